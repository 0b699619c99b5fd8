from hypothesis import settings

from tests.running import refserver, refserver_program, simulator  # noqa: F401
from tests.scripted import scripted  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
