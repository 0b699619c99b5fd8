"""One case of a plan file, as checked records. Prices are converted here, once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadtest.config import units
from loadtest.config.options import OPTIONS
from loadtest.cost.prices import hourly_cost
from loadtest.tools.budget.keys import Keys, count, divisor, share, switch
from servers.errors import SetupError

WAYS = {
    "on_demand": ("price_per_hour",),
    "reserved": ("price_per_hour",),
    "spot": ("price_per_hour", "interruptions"),
    "owned": ("price", "life_years", "power_watts", "price_per_kwh", "hosting_per_month"),
    "api": (
        *("per_million_input_tokens", "per_million_cached_input_tokens"),
        *("per_million_output_tokens", "per_thousand_images", "per_thousand_requests"),
    ),
}
RUN_GROUPS = ("serving", "jobs")  # the tables whose entries name a run
CASE_KEYS = (
    *("exchange_rate", "tax", "contingency", "monthly_limit"),
    *(*RUN_GROUPS, "monthly", "training"),
)
TYPED_KEYS = ("capacity_rps", "input_tokens", "output_tokens")
RATE_KEYS = ("peak_rate", "average_rate")
_WORK = ("run", "from_run", *TYPED_KEYS, "cache_hit_rate", "cold_start", "pay")
_SERVICE = (
    *(*_WORK, *RATE_KEYS, "hourly_rates", "headroom", "spares"),
    *("scaling", "doubling_time", *WAYS),
)
_JOB_WAYS = ("on_demand", "spot", "api")  # the others are paid for by the month
_JOB = (*_WORK, "images", "requests", "replicas", *_JOB_WAYS)
_TRAINING = (
    *("parameters", "tokens", "gpu_tflops", "mfu", "price_per_gpu_hour"),
    *("gpus", "scaling_efficiency", "runs"),
)


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a service and a job both have. A figure that is None is left to the run."""

    key: str  # its place in the plan, for messages
    run: Path | None
    capacity_rps: float | None
    input_tokens: float | None
    output_tokens: float | None
    cache_hit_rate: float | None
    cold_start_s: float | None
    ways: dict[str, dict[str, float]]  # the keys of WAYS
    pay: str


@dataclass(frozen=True, kw_only=True)
class Service(Work):
    peak_rate: float
    average_rate: float
    hourly_rates: list[float] | None
    headroom: float
    spares: int
    scaling: bool
    doubling_s: float | None


@dataclass(frozen=True, kw_only=True)
class Job(Work):
    # One of these two.
    images: float | None
    requests: float | None
    replicas: int


@dataclass(frozen=True)
class Item:
    price: float
    quantity: float = 1
    taxed: bool = True


@dataclass(frozen=True, kw_only=True)
class Training:
    parameters: float
    tokens: float
    gpu_tflops: float
    mfu: float
    price_per_gpu_hour: float
    gpus: int
    scaling_efficiency: float
    runs: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Every price is in `currency`, before tax."""

    currency: str | None
    exchange_rate: float | None
    tax: float
    contingency: float
    monthly_limit: float | None
    serving: dict[str, Service]
    jobs: dict[str, Job]
    monthly: dict[str, Item]
    training: Training | None


@dataclass(frozen=True)
class _Prices:
    currency: str | None
    exchange_rate: float | None
    two_currencies: bool = False  # a bare number could be in either

    def __call__(self, text: str) -> float:
        """A bare number is converted; "500 INR" is in the budget's own currency already."""
        own = self.currency and text.upper().endswith(self.currency)
        try:
            amount = units.number(text[:-3] if own else text)
        except ValueError as expected:
            also = f', or "500 {self.currency}"' if self.currency else ""
            raise ValueError(f"{expected}{also}") from None
        if amount and self.two_currencies and not own:
            raise ValueError(
                f'its currency, as in "{text} {self.currency}", since the run was priced in '
                "another. Or give exchange_rate, which converts every bare price"
            )
        return amount if own else hourly_cost(amount, self.exchange_rate, tax=0)


def read_plan(document: dict[str, Any], folder: Path, two_currencies: bool = False) -> Plan:
    """One case. Run folders are found from `folder`, the plan's own."""
    top = Keys(document, "", None)
    currency = top.get("currency", OPTIONS["currency"].parse)
    price = _Prices(currency, top.get("exchange_rate", divisor), two_currencies)
    if price.exchange_rate and not currency:
        raise SetupError("exchange_rate needs currency, the currency it converts prices to.")
    serving, jobs, monthly = (top.table(name, None) for name in (*RUN_GROUPS, "monthly"))
    for group, own_keys, example in ((serving, _SERVICE, "chat"), (jobs, _JOB, "archive")):
        if name := next((n for n in group if n in own_keys and not group.is_table(n)), None):
            raise SetupError(
                f"{group.name(name)} needs a table with a name. Put it under [{group.path}.NAME], "
                f"as in [{group.path}.{example}]."
            )
    for name in monthly:
        if name in ("currency", *CASE_KEYS) and name != "jobs":  # `jobs` may well name a cost
            raise SetupError(f"{monthly.name(name)} would be a cost. Move it above every [table].")
    plan = Plan(
        currency=currency,
        exchange_rate=price.exchange_rate,
        tax=top.get("tax", share()) or 0,
        contingency=top.get("contingency", share()) or 0,
        monthly_limit=top.get("monthly_limit", _Prices(currency, None)),
        serving={name: _service(serving.table(name, _SERVICE), price, folder) for name in serving},
        jobs={name: _job(jobs.table(name, _JOB), price, folder) for name in jobs},
        monthly={name: _item(monthly, name, price) for name in monthly},
        training=_training(top.table("training", _TRAINING), price) if "training" in top else None,
    )
    if not (plan.serving or plan.monthly):
        if not (plan.training or plan.jobs):
            raise SetupError(
                "there is nothing to cost. Add [serving.NAME], [monthly], [jobs.NAME] or "
                "[training]; 'loadtest init' writes an example."
            )
        if plan.monthly_limit is not None:
            raise SetupError("monthly_limit has nothing to check: all is paid once. Drop it.")
    return plan


def run_folder(keys: Keys, folder: Path) -> Path | None:
    if (run := keys.get("run", str)) is None:
        return None
    return folder / (Path.home() / run[2:] if run[:2] == "~/" else run)


def _service(keys: Keys, price: _Prices, folder: Path) -> Service:
    work = _work(keys, tuple(WAYS), price, folder)
    hourly = keys.each("hourly_rates", units.number, 24) if "hourly_rates" in keys else None
    if hourly:
        peak, average = max(hourly), sum(hourly) / 24
        if peak < 1e-6:
            raise SetupError(f"{keys.name('hourly_rates')} holds no traffic. Give requests/s.")
    else:
        peak, average = keys.need("peak_rate", divisor), keys.need("average_rate", divisor)
        if average > peak:
            raise SetupError(f"{keys.name('average_rate')} is above peak_rate. Swap them?")
    return Service(
        **vars(work),
        peak_rate=peak,
        average_rate=average,
        hourly_rates=hourly,
        headroom=keys.get("headroom", share(high=0.99)) or 0,
        spares=keys.get("spares", units.whole(0, 10_000)) or 0,
        scaling=bool(keys.get("scaling", switch)),
        doubling_s=keys.get("doubling_time", units.some_seconds),
    )


def _job(keys: Keys, price: _Prices, folder: Path) -> Job:
    if ("images" in keys) == ("requests" in keys):
        raise SetupError(f'{keys.path} needs either images or requests, as in images = "1M".')
    return Job(
        **vars(_work(keys, _JOB_WAYS, price, folder)),
        images=keys.get("images", count),
        requests=keys.get("requests", count),
        replicas=keys.get("replicas", units.whole(1, 10_000)) or 1,
    )


def _work(keys: Keys, offered: Sequence[str], price: _Prices, folder: Path) -> Work:
    if "run" not in keys and "capacity_rps" not in keys:
        raise SetupError(f'{keys.name("run")} is missing. Name a run folder: run = "runs/NAME".')
    ways = {way: _way(way, keys, price) for way in offered if way in keys}
    if not ways:
        raise SetupError(
            f"{keys.path} has no price. Add on_demand.price_per_hour, or another way to pay: "
            f"{', '.join(offered[1:])}."
        )
    # Only an API's bill depends on the share that is cached, so it may stand beside those prices.
    api = keys.table("api", None)
    return Work(
        key=keys.path,
        run=run_folder(keys, folder),
        capacity_rps=keys.get("capacity_rps", divisor),
        input_tokens=keys.get("input_tokens", divisor),
        output_tokens=keys.get("output_tokens", units.number),
        cache_hit_rate=(api if "cache_hit_rate" in api else keys).get("cache_hit_rate", share()),
        cold_start_s=keys.get("cold_start", units.seconds),
        ways=ways,
        pay=keys.get("pay", units.one_of(*ways)) or next(iter(ways)),
    )


def _way(way: str, work: Keys, price: _Prices) -> dict[str, float]:
    """Only an API's keys are optional: which of them it needs depends on the requests."""
    if way == "api":
        keys = work.table(way, (*WAYS[way], "cache_hit_rate"))
        return {key: keys.need(key, price) for key in WAYS[way] if key in keys}
    keys = work.table(way, WAYS[way])
    parsers = {"interruptions": share(), "life_years": divisor, "power_watts": units.number}
    return {key: keys.need(key, parsers.get(key, price)) for key in WAYS[way]}


def _item(monthly: Keys, name: str, price: _Prices) -> Item:
    if not monthly.is_table(name):
        return Item(monthly.need(name, price))
    keys = monthly.table(name, ("price", "quantity", "taxed"))
    quantity = keys.need("quantity", units.number) if "quantity" in keys else 1
    return Item(keys.need("price", price), quantity, keys.get("taxed", switch) is not False)


def _training(keys: Keys, price: _Prices) -> Training:
    return Training(
        parameters=keys.need("parameters", count),
        tokens=keys.need("tokens", count),
        gpu_tflops=keys.need("gpu_tflops", divisor),
        mfu=keys.need("mfu", share(low=0.001)),
        price_per_gpu_hour=keys.need("price_per_gpu_hour", price),
        gpus=keys.get("gpus", units.whole(1)) or 1,
        scaling_efficiency=keys.get("scaling_efficiency", share(low=0.001)) or 1,
        runs=keys.get("runs", units.whole(1)) or 1,
    )
