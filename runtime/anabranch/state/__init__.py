"""Views of the state, and the one function that decides whether a proposal applies to one."""
