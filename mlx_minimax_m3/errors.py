"""Failures that a user can act on. Front ends show the message alone, with no traceback."""


class M3Error(Exception):
    """The message is one sentence that names the cause and, where there is one, the remedy."""


class InputError(M3Error, ValueError):
    """A message, picture, option or request is wrong."""


class ContextError(InputError):
    """A prompt is longer than the context window."""


class CheckpointError(M3Error):
    """A model's files are missing, damaged or in an unknown layout."""


class CapacityError(M3Error):
    """The job needs more memory, disk or queue space than there is."""
