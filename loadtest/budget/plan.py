"""A plan file as checked records, one for each case. Prices are converted here, once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadtest.analysis.cost import hourly_cost
from loadtest.budget.keys import Keys, count, divisor, share, switch
from loadtest.config import units
from loadtest.config.options import OPTIONS
from servers.errors import SetupError

WAYS = {
    "on_demand": ("price_per_hour",),
    "reserved": ("price_per_hour",),
    "spot": ("price_per_hour", "interruptions"),
    "owned": ("price", "life_years", "power_watts", "price_per_kwh", "hosting_per_month"),
    "api": ("per_million_input_tokens", "per_million_output_tokens", "per_thousand_images"),
}
_CASE = ("exchange_rate", "tax", "contingency", "monthly_limit", "serving", "monthly", "training")
_TYPED = ("capacity_rps", "input_tokens", "output_tokens")
_RATES = ("peak_rate", "average_rate")
_SERVICE = ("run", *_TYPED, *_RATES, "hourly_rates", "headroom", "spares", "pay", "scaling", *WAYS)
_TRAINING = (
    *("parameters", "tokens", "gpu_tflops", "mfu", "price_per_gpu_hour"),
    *("gpus", "scaling_efficiency", "runs"),
)
# Two ways to say one thing. A case that uses one drops the other from the rest of the plan.
_RIVALS = ((("run",), _TYPED), (("hourly_rates",), _RATES))


@dataclass(frozen=True, kw_only=True)
class Service:
    key: str  # its place in the plan, for messages
    run: Path | None
    capacity_rps: float | None
    input_tokens: float
    output_tokens: float
    peak_rate: float
    average_rate: float
    hourly_rates: list[float] | None
    headroom: float
    spares: int
    ways: dict[str, dict[str, float]]  # the keys of WAYS
    pay: str
    scaling: bool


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
    monthly: dict[str, Item]
    training: Training | None


@dataclass(frozen=True)
class _Prices:
    currency: str | None
    exchange_rate: float | None

    def __call__(self, text: str) -> float:
        """A bare number is converted; "500 INR" is in the budget's own currency already."""
        own = self.currency and text.upper().endswith(self.currency)
        try:
            amount = units.number(text[:-3] if own else text)
        except ValueError as expected:
            also = f', or "500 {self.currency}"' if self.currency else ""
            raise ValueError(f"{expected}{also}") from None
        return amount if own else hourly_cost(amount, self.exchange_rate, tax=0)


def split_cases(document: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each case laid over the rest of the plan. Without cases there is one, with no name."""
    cases = Keys(document, "", ("currency", *_CASE, "cases")).table("cases", None)
    base = {key: value for key, value in document.items() if key != "cases"}
    for name in cases:
        cases.table(name, _CASE)
    return {name: _overlaid(base, document["cases"][name]) for name in cases} or {"": base}


def _overlaid(base: dict[str, Any], changes: dict[str, Any], path: str = "") -> dict[str, Any]:
    merged = dict(base)
    if path.startswith("/serving/"):
        for pair in _RIVALS:
            for used, dropped in (pair, pair[::-1]):
                if changes.keys() & used:
                    merged = {key: value for key, value in merged.items() if key not in dropped}
    for key, value in changes.items():
        old = merged.get(key)
        if path == "/monthly" and old is not None:
            # A bare amount is the whole line, but a new amount does not make a salary taxable.
            old = old if isinstance(old, dict) else {"price": old}
            value = value if isinstance(value, dict) else {"price": value, "quantity": 1}
        both = isinstance(value, dict) and isinstance(old, dict)
        merged[key] = _overlaid(old or {}, value, f"{path}/{key}") if both else value
    return merged


def read_plan(document: dict[str, Any], folder: Path) -> Plan:
    """One case. Run folders are found from `folder`, the plan's own."""
    top = Keys(document, "", None)
    currency = top.get("currency", OPTIONS["currency"].parse)
    price = _Prices(currency, top.get("exchange_rate", divisor))
    if price.exchange_rate and not currency:
        raise SetupError("exchange_rate needs currency, the currency it converts prices to.")
    serving, monthly = top.table("serving", None), top.table("monthly", None)
    for name in serving:
        if name in _SERVICE:
            raise SetupError(
                f"{serving.name(name)} belongs to a named service. Put it under [serving.NAME], "
                "as in [serving.chat]."
            )
    for name in monthly:
        if name in ("currency", *_CASE):
            raise SetupError(f"{monthly.name(name)} would be a cost. Move it above every [table].")
    plan = Plan(
        currency=currency,
        exchange_rate=price.exchange_rate,
        tax=top.get("tax", share()) or 0,
        contingency=top.get("contingency", share()) or 0,
        monthly_limit=top.get("monthly_limit", _Prices(currency, None)),
        serving={name: _service(serving.table(name, _SERVICE), price, folder) for name in serving},
        monthly={name: _item(monthly, name, price) for name in monthly},
        training=_training(top.table("training", _TRAINING), price) if "training" in top else None,
    )
    if not (plan.serving or plan.monthly):
        if not plan.training:
            raise SetupError(
                "there is nothing to cost. Add [serving.NAME], [monthly] or [training]; "
                "'loadtest init' writes an example."
            )
        if plan.monthly_limit is not None:
            raise SetupError("monthly_limit has nothing to check: training is paid once. Drop it.")
    return plan


def _service(keys: Keys, price: _Prices, folder: Path) -> Service:
    for (one,), others in _RIVALS:
        if one in keys and (clash := next((key for key in others if key in keys), None)):
            raise SetupError(f"{keys.name(one)} already gives {clash}. Keep one of them.")
    if "run" not in keys and "capacity_rps" not in keys:
        raise SetupError(f'{keys.name("run")} is missing. Name a run folder: run = "runs/NAME".')
    hourly = keys.each("hourly_rates", units.number, 24) if "hourly_rates" in keys else None
    if hourly:
        peak, average = max(hourly), sum(hourly) / 24
        if peak < 1e-6:
            raise SetupError(f"{keys.name('hourly_rates')} holds no traffic. Give requests/s.")
    else:
        peak, average = keys.need("peak_rate", divisor), keys.need("average_rate", divisor)
        if average > peak:
            raise SetupError(f"{keys.name('average_rate')} is above peak_rate. Swap them?")
    ways = {way: _way(way, keys.table(way, WAYS[way]), price) for way in WAYS if way in keys}
    if not ways:
        raise SetupError(
            f"{keys.path} has no price. Add on_demand.price_per_hour, or another way to pay: "
            f"{', '.join(list(WAYS)[1:])}."
        )
    run = keys.get("run", str)
    return Service(
        key=keys.path,
        run=None if run is None else folder / (Path.home() / run[2:] if run[:2] == "~/" else run),
        capacity_rps=keys.get("capacity_rps", divisor),
        input_tokens=keys.get("input_tokens", divisor) or 0,
        output_tokens=keys.get("output_tokens", units.number) or 0,
        peak_rate=peak,
        average_rate=average,
        hourly_rates=hourly,
        headroom=keys.get("headroom", share(high=0.99)) or 0,
        spares=keys.get("spares", units.whole(0, 10_000)) or 0,
        ways=ways,
        pay=keys.get("pay", units.one_of(*ways)) or next(iter(ways)),
        scaling=bool(keys.get("scaling", switch)),
    )


def _way(way: str, keys: Keys, price: _Prices) -> dict[str, float]:
    """Only an API's keys are optional: which of them it needs depends on the requests."""
    parsers = {"interruptions": share(), "life_years": divisor, "power_watts": units.number}
    wanted = keys if way == "api" else WAYS[way]
    return {key: keys.need(key, parsers.get(key, price)) for key in wanted}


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
