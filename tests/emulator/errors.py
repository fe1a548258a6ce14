class RejectedError(Exception):
    """The source is not valid Metal, or not on every Mac."""


class FaultError(Exception):
    """A thread did something whose result Metal leaves undefined."""
