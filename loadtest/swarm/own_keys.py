"""How a worker comes by the flags that may hold a key, since Locust's channel is in clear.

A forked worker has the master's command line, and one that the master adds is given them in its
environment. One on another machine needs them on its own command line.
"""

import json
import os

from locust.env import Environment
from msgspec.structs import replace

from loadtest.config.settings import Flags
from loadtest.config.withholding import public_flags
from loadtest.engine.briefing import Briefing
from loadtest.engine.scenario import place_classes
from loadtest.swarm.command_line import given_flags
from loadtest.swarm.messages import Order
from loadtest.swarm.users import described, our_classes
from servers.errors import SetupError

_VARIABLE = "LOADTEST_WITHHELD"


def without_keys(order: Order) -> Order:
    """The order as it may cross the channel."""
    if not isinstance(order, Briefing):
        return order
    return replace(order, withheld=dict.fromkeys(order.withheld, ""))


def environment_with(withheld: Flags) -> dict[str, str]:
    return {**os.environ, _VARIABLE: json.dumps(dict(withheld))}


class OwnKeys:
    """Made at a worker's start, before Locust replaces its options with the master's."""

    def __init__(self, environment: Environment) -> None:
        self._classes = [*map(described, our_classes(environment))]
        self._given = given_flags(environment.parsed_options) if environment.parsed_options else {}
        self._given |= json.loads(os.environ.pop(_VARIABLE, "{}"))

    def put_into(self, briefing: Briefing) -> Briefing:
        flags = {n: text for n, text in briefing.flags.items() if n not in briefing.withheld}
        flags |= self._given
        if not all(briefing.withheld.values()):  # the master may have had them from the classes
            _, own = place_classes([c for c in self._classes if c.name in briefing.homes], flags)
            flags = {name: text for each in (*own.values(), flags) for name, text in each.items()}
        filled = {n: text or flags.get(n, "") for n, text in briefing.withheld.items()}
        for name, text in filled.items():
            if not text or public_flags({name: text})[name] != briefing.flags[name]:
                raise SetupError(
                    f"--{name} may hold a key, so it does not cross the channel to workers. Give "
                    f"each worker the same --{name}, or keep the key in a variable that each one "
                    "exports, for --api-key-env or a --header's ${NAME}."
                )
        return replace(briefing, withheld=filled)
