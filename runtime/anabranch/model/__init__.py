"""The vocabulary that every layer shares: errors, values, options, outcomes, messages."""
