"""The owner of the state and the log: a state machine, and the service that hosts it."""
