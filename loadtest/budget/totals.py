"""A whole budget: each case's lines, contingency, tax and limit."""

from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from loadtest.analysis.cost import to_cents
from loadtest.analysis.figures import Summary
from loadtest.budget import assumptions
from loadtest.budget.figures import Budget, Case, Line, Monthly, TrainingEstimate
from loadtest.budget.plan import Plan, Training, read_plan, split_cases
from loadtest.budget.replica import find_replica
from loadtest.budget.serving import cents, cost_service
from loadtest.files.problems import shown
from loadtest.report.text import plain
from servers.errors import SetupError

_Charge = tuple[str, Decimal, bool]  # its name, its amount and whether it is taxed


def make_budget(document: dict[str, Any], path: Path) -> Budget:
    cases, name = {}, ""
    read: dict[Path, Summary] = {}
    try:
        for name, table in split_cases(document).items():
            plan = read_plan(table, path.parent)
            cases[name] = _case(plan, read)
    except SetupError as error:
        case = f", case {shown(name)}" if name else ""
        raise SetupError(plain(f"{path}{case}: {error}")) from None
    first = msgspec.structs.asdict(next(iter(cases.values())))
    return Budget(**first, currency=plan.currency, cases={} if "" in cases else cases)


def _case(plan: Plan, read: dict[Path, Summary]) -> Case:
    case = Case(serving={}, monthly=None, training=None, warnings=[], assumptions=[])
    case.assumptions += assumptions.of_plan(plan)
    charges: list[_Charge] = []
    for name, service in plan.serving.items():
        replica = find_replica(service, read)
        serving = case.serving[name] = cost_service(service, replica, plan.tax)
        chosen = next(way for way in serving.ways if way.chosen)
        charges.append((f"Serving: {name}", cents(chosen.before_tax, service.key), True))
        case.warnings += [f"{name}: {text}" for text in replica.warnings]
        said = assumptions.of_service(service, replica, serving, plan.currency)
        case.assumptions += [f"{name}: {text}" for text in said]
    for name, item in plan.monthly.items():
        amount = cents(item.quantity * item.price, f"monthly.{shown(name)}")
        charges.append((name, amount, item.taxed))
    if charges:
        statement, limit = _statement(charges, plan), plan.monthly_limit
        over = limit is not None and statement["total"] > limit
        case.monthly = Monthly(**statement, limit=limit, over_limit=over)
    if plan.training:
        case.training = _training(plan.training, plan)
        case.assumptions += assumptions.of_training(plan.training, plan.currency)
    return case


def _training(training: Training, plan: Plan) -> TrainingEstimate:
    flops = float(6 * round(training.parameters) * round(training.tokens))
    flops_a_second = training.gpu_tflops * 1e12 * training.mfu * training.scaling_efficiency
    gpu_hours = training.runs * flops / flops_a_second / 3600
    cost = cents(gpu_hours * training.price_per_gpu_hour, "training")
    return TrainingEstimate(
        **_statement([("GPU time", cost, True)], plan),
        flops=flops,
        gpu_hours=gpu_hours,
        days=gpu_hours / training.gpus / 24,
    )


def _statement(charges: list[_Charge], plan: Plan) -> dict[str, Any]:
    """Lines are rounded before they are added, so a reader's own sum agrees with the total."""
    subtotal = sum((amount for _, amount, _ in charges), Decimal(0))
    taxable = sum((amount for _, amount, taxed in charges if taxed), Decimal(0))
    contingency = to_cents(float(subtotal) * plan.contingency)
    taxable += to_cents(float(taxable) * plan.contingency)
    tax = to_cents(float(taxable) * plan.tax)
    return {
        "lines": [Line(name, float(amount)) for name, amount, _ in charges],
        "subtotal": float(subtotal),
        "contingency": float(contingency),
        "tax": float(tax),
        "total": float(subtotal + contingency + tax),
    }
