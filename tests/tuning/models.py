"""Tunes in virtual time: the real plan, loop and searches, on servers made from their settings."""

from loadtest.config.settings import parse_settings
from loadtest.tools.tuning import state
from loadtest.tools.tuning.costs import Costs
from loadtest.tools.tuning.loop import run_tune
from loadtest.tools.tuning.plan import STOP_S, TunePlan
from loadtest.tools.tuning.reading import read_summary
from loadtest.tools.tuning.space import read_space
from tests.virtual import run_virtual

START_S = 10


class VirtualLauncher:
    """`server(settings, seed)` makes a modelled server, or gives "broke" or "hung"."""

    def __init__(self, server, seed, in_force):
        self.server, self.seed, self.in_force = server, seed, in_force

    def launch(self, trial, settings, limit_s):
        self.seed += 1000
        server = self.server(trial.settings, self.seed)
        if isinstance(server, str):
            trial.reason, trial.seconds = server, limit_s + STOP_S if server == "hung" else START_S
            return
        own = settings.changed({}, without=("launch", "server-args")).flags
        run = run_virtual(server, own, seed=self.seed)
        if START_S + run.seconds > limit_s:
            trial.reason, trial.seconds = "stopped", limit_s + STOP_S
            return
        read_summary(trial, run.summary, settings)
        trial.in_force = dict(self.in_force)
        trial.start_s, trial.seconds = START_S, START_S + run.seconds


def virtual_tune(server, vary, seed=0, candidates=None, pick=TunePlan.pick, in_force=(), **flags):
    """The finished tune, and its costs."""
    flags = {
        "launch": "vllm",
        "slo": "ttft_p95<500ms,errors<1%",
        "output-tokens": "2",
        "time-budget": "2h",
        **{name.replace("_", "-"): str(value) for name, value in flags.items()},
    }
    settings = parse_settings(flags)
    costs = Costs(settings, read_space(flags, vary, candidates))
    tune = state.new_tune("chat", settings, vary, candidates, [])
    tune.candidates = len(costs.space)
    launcher = VirtualLauncher(server, seed, in_force)
    list(run_tune(tune, TunePlan(costs, pick), launcher))
    return tune, costs
