"""The one error that the command reports without a traceback."""


class InputError(ValueError):
    """A file or an option cannot be used. The message says why, and what to do."""
