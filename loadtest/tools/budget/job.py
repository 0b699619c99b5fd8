"""A one-off job, such as a million images: how long it takes, and what it costs each way."""

import msgspec

from loadtest.cost.prices import to_cents
from loadtest.tools.budget import prices
from loadtest.tools.budget.figures import JobQuote, JobWay
from loadtest.tools.budget.plan import Job, Plan
from loadtest.tools.budget.replica import Replica
from servers.errors import SetupError


def quote_job(job: Job, replica: Replica, plan: Plan) -> JobQuote:
    if job.images and not replica.images:
        raise SetupError(f"{job.key} counts images, and its run sent none. Give requests instead.")
    requests = job.images / replica.images if job.images else job.requests
    assert requests
    seconds = requests / (replica.capacity_rps * job.replicas) + (replica.cold_start_s or 0)
    hours, ways = seconds / 3600, []
    for way, terms in job.ways.items():
        if way == "api":
            cost = requests * prices.api_request(job, replica)
        else:
            cost = hours * job.replicas * prices.replica_hour(way, terms)
        before_tax = prices.cents(cost, f"{job.key}.{way}")
        thousand = cost * (1 + plan.tax) / requests * 1000
        ways.append(
            JobWay(
                way=way,
                chosen=way == job.pay,
                before_tax=float(before_tax),
                cost=prices.with_tax(before_tax, plan.tax),
                per_thousand_requests=thousand,
                per_thousand_images=thousand / replica.images if replica.images else None,
            )
        )
    chosen = next(way for way in ways if way.chosen)
    line = "API calls" if chosen.way == "api" else "Replica time"
    return JobQuote(
        **msgspec.structs.asdict(replica.basis),
        **prices.statement([(line, to_cents(chosen.before_tax), True)], plan),
        capacity_rps=replica.capacity_rps,
        requests=requests,
        images=job.images or requests * replica.images or None,
        replicas=job.replicas,
        hours=hours,
        replica_hours=hours * job.replicas,
        ways=ways,
    )
