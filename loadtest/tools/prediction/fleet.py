"""Several replicas behind a balancer. Each has its own queue and its own prefix cache."""

from collections.abc import Mapping

from loadtest.telemetry.reading import Reading
from loadtest.telemetry.replicas import Replicas
from loadtest.tools.prediction.costs import Costs
from loadtest.tools.prediction.replica import Replica
from loadtest.tools.prediction.server import Call, ServerModel

BALANCERS = ("round-robin", "least-requests", "prefix-aware")
# A prefix-aware balancer passes over a replica that is this much busier than the mean, or one
# popular prefix would draw all the traffic. The few requests more are for a nearly idle fleet.
_BUSIEST, _FEW_MORE = 1.25, 2


class Fleet(ServerModel):
    def __init__(self, costs: Costs, replicas: int, balancer: str) -> None:
        self._replicas = [Replica(costs, seed) for seed in range(replicas)]
        self._balancer = balancer
        self._turn = 0

    def serve(self, call: Call) -> None:
        self._choose(call).serve(call)

    def cancel(self, call: Call) -> None:
        for replica in self._replicas:
            replica.cancel(call)

    def readings(self) -> Mapping[str, float]:
        """Joined as the pages of real replicas are."""
        return Replicas().join([Reading(dict(one.readings())) for one in self._replicas]).values

    def _choose(self, call: Call) -> Replica:
        """Replicas that are equally good take turns, as in nginx."""
        self._turn = (self._turn + 1) % len(self._replicas)
        if self._balancer == "round-robin":
            return self._replicas[self._turn]
        in_turn = self._replicas[self._turn :] + self._replicas[: self._turn]
        if self._balancer == "least-requests" or not call.block_keys:
            return min(in_turn, key=lambda replica: replica.in_flight)
        most = _BUSIEST * sum(replica.in_flight for replica in in_turn) / len(in_turn) + _FEW_MORE
        return min(
            (replica for replica in in_turn if replica.in_flight <= most),
            key=lambda replica: (-replica.cached_blocks(call.block_keys), replica.in_flight),
        )


def server_of(costs: Costs, replicas: int, balancer: str | None) -> ServerModel:
    return Fleet(costs, replicas, balancer) if balancer and replicas > 1 else Replica(costs)
