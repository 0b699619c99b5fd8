"""The one error that reaches the user as a message, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_CAUSE = 500  # characters; a library may put a whole page or graph into its message


class SetupError(Exception):
    """Work cannot start. The text names the cause and the cure; the exit code is 2."""


@contextmanager
def or_else(failure: str, cure: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns these `kinds` of exception into a SetupError. With none it takes every kind, for the
    libraries whose exceptions share no base class."""
    caught = kinds or Exception
    try:
        yield
    except SetupError:
        raise
    except caught as error:
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE] or type(error).__name__
        raise SetupError(f"{failure} ({cause}). {cure}") from None
