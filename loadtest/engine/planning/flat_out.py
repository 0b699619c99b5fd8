"""The opening of a sweep or a search: short closed-loop stages, with more users each time.

A closed loop cannot build a backlog, so it finds the ceiling without drowning the server. It keeps
to --max-rate as well: N users whose visits take at least T seconds start at most N / T a second.
"""

import math
from collections.abc import Sequence

from loadtest.engine.planning.timing import Timing
from loadtest.figures.schema import StageFigures
from loadtest.figures.sweep import flat_out, levelled_off, visits_a_second
from loadtest.runs.records import Stage

# Nearly every server batches this many, and one that does not is found out by the next stage.
_FIRST_USERS = 8
# While each user is served about as fast as on the idle server, the ceiling is far away.
_UNHINDERED, _LONG_STEP, _SHORT_STEP = 0.8, 4, 2
# Enough to tell 5% more throughput from none.
_WARMUP_S, _WINDOW_S, _VISITS_A_WINDOW = 1.0, 3.0, 3


def next_ramp_stage(stages: Sequence[StageFigures], timing: Timing) -> Stage | None:
    """None once throughput has levelled off, or a flag allows no more users."""
    ramp, settings = flat_out(stages), timing.settings
    if levelled_off(ramp):
        return None
    # One user's visit takes this long, waits and pacing included.
    cycles_s = [(s.concurrency or 0) / visits_a_second(s) for s in ramp if visits_a_second(s)]
    fastest_s = min(cycles_s, default=timing.visit_s)
    most = min(math.floor(settings.max_rate * fastest_s), settings.max_in_flight)
    if not ramp:
        # Even if the server takes them one at a time, none waits long enough to time out.
        patient = math.floor(settings.idle_timeout / timing.request_s / 2)
        users = min(max(min(_FIRST_USERS, patient), 1), most)
        return closed_stage(users, timing.visit_s, timing) if users else None
    before, cycle_s = ramp[-1].concurrency or 1, cycles_s[-1] if cycles_s else timing.visit_s
    unhindered = min(fastest_s, timing.visit_s) / cycle_s > _UNHINDERED
    users = before * (_LONG_STEP if unhindered else _SHORT_STEP)
    if users > most:
        # A smaller step than this would look like levelling off on any server.
        if most < before * _SHORT_STEP:
            return None
        users = most
    return closed_stage(users, cycle_s, timing)


def closed_stage(users: int, cycle_s: float, timing: Timing, least_s: float = _WINDOW_S) -> Stage:
    """`cycle_s` is a visit's time under this load, as far as is known.

    The window holds a whole number of cycles, since users who move in step deliver in waves.
    """
    cycles = max(math.ceil(least_s / cycle_s), _VISITS_A_WINDOW)
    return Stage(
        role="flat-out",
        concurrency=users,
        seconds=round(cycles * cycle_s, 2),
        warmup_s=timing.warmup_s(max(_WARMUP_S, cycle_s)),
    )
