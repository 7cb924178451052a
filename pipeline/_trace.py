"""Where the stages report what they did and when, while a trace is being taken."""

#: Whether a trace is being taken. Read it as `_trace.active`, and call `span` only if it is true.
active = False


def span(lane: str, started: float, ended: float, label: str) -> None:
    """Record work that has just ended. The times may be by any clock that counts seconds."""
