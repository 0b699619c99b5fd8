"""A plan's cases, each laid over the rest of the plan to make a whole plan of its own."""

from typing import Any

from loadtest.tools.budget.keys import Keys
from loadtest.tools.budget.plan import CASE_KEYS, RATE_KEYS, RUN_GROUPS, TYPED_KEYS
from servers.errors import SetupError

_Table = dict[str, Any]
# Two ways to say one thing, of which a table may hold only one.
_RIVALS = {"run": TYPED_KEYS, "hourly_rates": RATE_KEYS}


def split_cases(document: _Table) -> dict[str, _Table]:
    """Without cases there is one, with no name."""
    top = Keys(document, "", ("currency", *CASE_KEYS, "cases"))
    cases = top.table("cases", None)
    for keys in (top, *(cases.table(name, CASE_KEYS) for name in cases)):
        _refuse_rivals(keys)
    base = {key: value for key, value in document.items() if key != "cases"}
    return {name: _overlaid(base, document["cases"][name]) for name in cases} or {"": base}


def _refuse_rivals(top: Keys) -> None:
    for group in (top.table(name, None) for name in RUN_GROUPS):
        for keys in (group.table(name, None) for name in group if group.is_table(name)):
            for one, others in _RIVALS.items():
                if one in keys and (clash := next((key for key in others if key in keys), None)):
                    raise SetupError(f"{keys.name(one)} already gives {clash}. Keep one of them.")


def _overlaid(base: _Table, changes: _Table, path: tuple[str, ...] = ()) -> _Table:
    dropped = _displaced(base, changes) if len(path) == 2 and path[0] in RUN_GROUPS else []
    merged = {key: value for key, value in base.items() if key not in dropped}
    for key, value in changes.items():
        old = merged.get(key)
        if path == ("monthly",) and old is not None:
            # A bare amount is the whole line, but a new amount does not make a salary taxable.
            old = old if isinstance(old, dict) else {"price": old}
            value = value if isinstance(value, dict) else {"price": value, "quantity": 1}
        both = isinstance(value, dict) and isinstance(old, dict)
        merged[key] = _overlaid(old or {}, value, (*path, key)) if both else value
    return merged


def _displaced(service: _Table, changes: _Table) -> list[str]:
    """The service's keys that a case's own make void. A run stays while it has anything to give."""
    dropped = [key for one, others in _RIVALS.items() if one in changes for key in others]
    if changes.keys() & RATE_KEYS:
        dropped.append("hourly_rates")
    if changes.keys() >= set(TYPED_KEYS) and "from_run" not in service | changes:
        dropped.append("run")
    return dropped
