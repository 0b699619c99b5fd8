"""`loadtest budget --json`, as records. A released format: add fields, and never rename one."""

import msgspec


class Line(msgspec.Struct):
    name: str
    amount: float


class Statement(msgspec.Struct, kw_only=True):
    """Each amount is whole cents, and they add up exactly."""

    lines: list[Line]
    subtotal: float
    contingency: float
    tax: float
    total: float


class Monthly(Statement, kw_only=True):
    limit: float | None
    over_limit: bool


class TrainingEstimate(Statement, kw_only=True):
    flops: float  # of one run
    gpu_hours: float  # of all runs, before contingency
    days: float


class Way(msgspec.Struct, kw_only=True):
    """One way to pay. Costs are at the forecast traffic, with tax and without contingency."""

    way: str
    fleet: str | None  # "fixed" or "scaling"; an API has none
    chosen: bool
    before_tax: float
    monthly_cost: float
    per_request: float
    per_million_tokens: float | None
    per_thousand_images: float | None
    # Ranges of the average rate. None for a fleet that `scaling` leaves out of the comparison.
    cheapest_rps: list[tuple[float, float]] | None


class Fleet(msgspec.Struct):
    replicas: float  # the mean over the day
    utilisation: float


class Serving(msgspec.Struct, kw_only=True):
    run: str | None
    simulated: bool
    capacity_rps: float
    peak_rate: float
    average_rate: float
    fixed: Fleet
    scaling: Fleet
    ways: list[Way]
    compared_up_to_rps: float


class Case(msgspec.Struct, kw_only=True):
    serving: dict[str, Serving]
    monthly: Monthly | None
    training: TrainingEstimate | None
    warnings: list[str]
    assumptions: list[str]


class Budget(Case, kw_only=True):
    """The first case, or the only one, stands at the top, so that a script reads both alike."""

    format: int = 1
    currency: str | None
    cases: dict[str, Case]
