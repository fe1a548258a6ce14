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


def require_format(what: object, found: object, known: int) -> None:
    """Refuse what a later release has stored."""
    if found != known:
        raise CheckpointError(
            f"{what} has format {found}, and only {known} is known; upgrade mlx-minimax-m3."
        )


def explained(error: Exception) -> Exception:
    """A failure of the GPU as a message with its remedy. Any other error comes back as it is."""
    if "[METAL] Command buffer execution failed" not in (text := str(error)):
        return error
    remedy = "a smaller --context" if "Memory" in text else "a smaller --prefill-step-size"
    return M3Error(f"macOS stopped the GPU's work ({text.partition(': ')[2].rstrip('.')}). Try {remedy}.")
