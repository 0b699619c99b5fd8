"""The one error that reaches the user as a message, with no traceback."""


class SetupError(Exception):
    """Work cannot start. The text names the cause and the cure; the exit code is 2."""
