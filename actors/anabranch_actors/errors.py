"""The one error of a host's own."""


class HostError(Exception):
    """Ray cannot be used as asked. The message names the cause and the remedy."""
