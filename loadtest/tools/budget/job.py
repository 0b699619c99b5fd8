"""A one-off job, such as a million images: how long it takes, and what it costs each way."""

from typing import NamedTuple

from loadtest.tools.budget import prices
from loadtest.tools.budget.figures import JobWay
from loadtest.tools.budget.plan import Job
from loadtest.tools.budget.replica import Replica
from servers.errors import SetupError


class Quote(NamedTuple):
    requests: float
    hours: float  # on its own replicas, without interruptions
    ways: list[JobWay]


def quote_job(job: Job, replica: Replica, tax: float) -> Quote:
    if job.images and not replica.images:
        raise SetupError(f"{job.key} counts images, and its run sent none. Give requests instead.")
    requests = job.images / replica.images if job.images else job.requests
    assert requests
    seconds = requests / (replica.capacity_rps * job.replicas) + (replica.cold_start_s or 0)
    ways = []
    for way, terms in job.ways.items():
        if way == "api":
            cost = requests * prices.api_request(job, replica)
        else:
            cost = seconds / 3600 * job.replicas * prices.replica_hour(way, terms)
        before_tax = prices.cents(cost, f"{job.key}.{way}")
        thousand = cost * (1 + tax) / requests * 1000
        ways.append(
            JobWay(
                way=way,
                chosen=way == job.pay,
                before_tax=float(before_tax),
                cost=prices.with_tax(before_tax, tax),
                per_thousand_requests=thousand,
                per_thousand_images=thousand / replica.images if replica.images else None,
            )
        )
    return Quote(requests, seconds / 3600, ways)
