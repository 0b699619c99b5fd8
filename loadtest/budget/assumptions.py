"""Every input and rule behind a budget, in sentences from which a reader can redo its sums."""

from collections.abc import Iterator

from loadtest.analysis.cost import HOURS_A_MONTH
from loadtest.budget.figures import Serving
from loadtest.budget.plan import Plan, Service, Training
from loadtest.budget.replica import Replica

_TERMS = {
    "on_demand": "On-demand is {price_per_hour} a replica-hour.",
    "reserved": "Reserved is {price_per_hour} a replica-hour, for the whole fixed fleet.",
    "spot": "Spot is {price_per_hour} a replica-hour, with {interruptions} more hours for "
    "interruptions.",
    "owned": "An owned replica costs {price} up front, spread evenly over {life_years} years with "
    "no interest or resale. It draws {power_watts} W at {price_per_kwh} a kWh, and hosting is "
    "{hosting_per_month} a month.",
}


def of_plan(plan: Plan) -> Iterator[str]:
    if plan.exchange_rate:
        yield (
            f"Prices are converted at {_full(plan.exchange_rate)} {plan.currency} to one unit, "
            f"except the monthly limit and those written in {plan.currency}."
        )
    elif plan.currency:
        yield f"With no exchange rate, every price is taken to be in {plan.currency}."
    yield (
        f"Prices are before tax. Contingency is {_percent(plan.contingency)} of the subtotal. Tax "
        f"is {_percent(plan.tax)}, on the taxed lines and their contingency."
    )
    if plan.serving:
        yield (
            f"A month is {HOURS_A_MONTH} hours. Replicas = rate / (capacity × (1 − headroom)), "
            "rounded up, plus spares. They share traffic evenly; a scaling fleet follows it at "
            "once, down to one replica plus spares."
        )
    for name, item in plan.monthly.items():
        amount = f"{_full(item.quantity)} × {_price(item.price, plan.currency)}"
        yield f"{name}: {amount} a month{'' if item.taxed else ', not taxed'}."


def of_service(
    service: Service, replica: Replica, serving: Serving, currency: str | None
) -> Iterator[str]:
    yield f"One replica carries {replica.capacity_rps:.6g} requests/s, {replica.source}."
    sizes = {
        "input tokens": replica.input_tokens,
        "output tokens": replica.output_tokens,
        "image(s)": replica.images,
    }
    if size := " and ".join(f"{n:,.6g} {unit}" for unit, n in sizes.items() if n):
        yield f"A request has {size} on average."
    if service.hourly_rates:
        yield f"Requests/s, hour by hour: {', '.join(f'{r:.10g}' for r in service.hourly_rates)}."
    else:
        yield (
            "With no hourly rates, the scaling fleet is costed as if traffic were at its peak "
            f"{service.average_rate / service.peak_rate * 100:.4g}% of the time and idle otherwise."
        )
    yield f"Headroom is {_percent(service.headroom)}, and spares are {service.spares}."
    for way, terms in service.ways.items():
        texts = {key: _price(value, currency) for key, value in terms.items()}
        texts |= {key: _full(terms.get(key, 0)) for key in ("life_years", "power_watts")}
        if way == "api":
            prices = ", ".join(f"{texts[key]} {key.replace('_', ' ')}" for key in terms)
            yield f"The API charges {prices}. Its latency and quality were not tested."
        else:
            yield _TERMS[way].format_map(
                texts | {"interruptions": _percent(terms.get("interruptions", 0))}
            )
    if len(service.ways) > 1:
        yield (
            f"Ways to pay are compared up to an average of {serving.compared_up_to_rps:,.6g} "
            "requests/s, with the forecast keeping its shape, and with "
            f"{'scaling' if service.scaling else 'fixed'} on-demand and spot fleets."
        )


def of_training(training: Training, currency: str | None) -> Iterator[str]:
    yield (
        f"Training is an estimate, not a measurement: FLOPs = 6 × {_full(training.parameters)} "
        f"parameters × {_full(training.tokens)} tokens, the rule for training every weight of a "
        "dense transformer."
    )
    yield (
        f"Training makes {training.runs:,} run(s), one after another, on {training.gpus:,} GPU(s) "
        f"of {_full(training.gpu_tflops)} peak TFLOPs, at {_percent(training.mfu)} MFU and "
        f"{_percent(training.scaling_efficiency)} scaling efficiency, for "
        f"{_price(training.price_per_gpu_hour, currency)} a GPU-hour."
    )


def _full(value: float) -> str:
    """Inputs are not rounded as results are, or the sums could not be checked."""
    return f"{value:,.0f}" if value >= 1e10 else f"{value:,.12g}"


def _price(value: float, currency: str | None) -> str:
    return f"{_full(value)} {currency or ''}".strip()


def _percent(share: float) -> str:
    return f"{share * 100:.10g}%"
