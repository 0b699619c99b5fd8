"""A plan's cases, each laid over the rest of the plan to make a whole plan of its own."""

from loadtest.tools.budget.checking import checked
from loadtest.tools.budget.plan import RATE_KEYS, RUN_GROUPS, Raw, named_entries, work_tables
from servers.errors import SetupError

_TYPED_KEYS = ("capacity_rps", "input_tokens", "output_tokens")
# Two ways to say one thing, of which a table may hold only one.
_RIVALS = {"run": _TYPED_KEYS, "hourly_rates": RATE_KEYS}


def split_cases(document: Raw) -> dict[str, Raw]:
    """Without cases there is one, with no name."""
    base = {key: value for key, value in document.items() if key != "cases"}
    _refuse_rivals(base, "")
    cases = {}
    for name, key, changes in named_entries(document, "cases"):
        if fixed := checked(changes, Raw, key).keys() & {"currency", "cases"}:
            raise SetupError(f"{key}.{min(fixed)} cannot differ by case. Move it out of [{key}].")
        _refuse_rivals(changes, key)
        cases[name] = _overlaid(base, changes)
    return cases or {"": base}


def _refuse_rivals(document: Raw, within: str) -> None:
    for _, _, key, table in work_tables(document, within):
        for one, others in _RIVALS.items():
            if one in table and (clash := next((k for k in others if k in table), None)):
                raise SetupError(f"{key}.{one} already gives {clash}. Keep one of them.")


def _overlaid(base: Raw, changes: Raw, path: tuple[str, ...] = ()) -> Raw:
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


def _displaced(service: Raw, changes: Raw) -> list[str]:
    """The service's keys that a case's own make void. A run stays while it has anything to give."""
    dropped = [key for one, others in _RIVALS.items() if one in changes for key in others]
    if changes.keys() & RATE_KEYS:
        dropped.append("hourly_rates")
    if changes.keys() >= set(_TYPED_KEYS) and "from_run" not in service | changes:
        dropped.append("run")
    return dropped
