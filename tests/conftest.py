import signal

from hypothesis import settings

from tests.running import refserver, refserver_program, simulator  # noqa: F401
from tests.scripted import scripted  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
