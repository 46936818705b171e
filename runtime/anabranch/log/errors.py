"""The log's errors, and the wording that both databases share."""

from anabranch.model.errors import LogError


class LogUnreachable(LogError):
    """The connection failed or was lost. A commit may have happened; opening later may work."""


class LogInUse(LogError):
    """Another runtime holds the log."""


class Fenced(LogError):
    """A newer coordinator has taken the log, so this one must stop."""


def damaged(location: str, cause: str) -> LogError:
    return LogError(
        f"the log {location} is damaged: {cause}. Restore it from a backup, or start a new log."
    )


def foreign(location: str, cause: str) -> LogError:
    return LogError(f"{location} is not an Anabranch log: {cause}. Give the log its own place.")


def missing(location: str) -> LogError:
    return LogError(f"there is no log at {location}. Check the name.")


def left_over(location: str) -> LogError:
    return LogError(
        f"the log {location} was deleted, moved or truncated, but {location}-wal is left and may "
        "hold its last merges. Put the log back, or delete that file too to start a new log."
    )


def moved(location: str) -> LogError:
    return LogError(
        f"the log {location} was deleted, moved or replaced while in use, so nothing more can "
        f"merge. Its last merges are in {location}-wal: put the log back beside that file, then "
        "open it again."
    )


def in_use(location: str) -> LogInUse:
    return LogInUse(
        f"the log {location} is in use by another runtime. Close that one first, or share one "
        "coordinator by giving both the same `name`."
    )


def unwritable(location: str, cause: str) -> LogError:
    return LogError(
        f"cannot write the log {location}: {cause}. Grant the permission, or choose another place."
    )


def full(location: str, cause: str) -> LogError:
    return LogError(
        f"the log {location} is out of space or its disk is failing: {cause}. Free some space, "
        "then open it again; every acknowledged merge is kept."
    )


def fenced(location: str) -> Fenced:
    return Fenced(f"a newer coordinator has taken over the log {location}, so this one must stop.")
