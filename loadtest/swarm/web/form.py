"""The start form: which of our flags it shows, in what order, and what it may change."""

import re
from typing import Any

from locust.env import Environment
from werkzeug.datastructures import ImmutableMultiDict, MultiDict

from loadtest.config.credentials import public_url
from loadtest.config.options import OPTIONS
from loadtest.swarm.users import BaseUser, tasks_of
from loadtest.tasks import combined
from loadtest.tasks.flags import applies

_FIRST = (
    *("concurrency", "rate", "find-capacity", "slo", "stage-time", "warmup-time"),
    *("input-tokens", "output-tokens", "dataset", "model", "price-per-hour", "currency"),
    *("exchange-rate", "tax", "peak-rate", "average-rate", "headroom", "spares", "replicas"),
)
_SPIKE = {"spike-rate", "spike-time"}


def template_args(environment: Environment, offered: dict[str, Any]) -> dict[str, Any]:
    """Fields hold what the last run was given, so that a mistake can be put right in place.

    `offered` is Locust's own list of fields, which includes any that the locustfile adds.
    """
    classes = [c for c in environment.user_classes if issubclass(c, BaseUser)]
    task = combined(task for c in classes for task in tasks_of(c))
    useless = {name for name in OPTIONS if not applies(name, task)}
    useless |= set() if classes[0].pattern == "spike" else _SPIKE
    defaults = {name: value for c in classes for name, value in c.defaults.items()}
    fields = {}
    for name in dict.fromkeys([*_FIRST, *OPTIONS]):
        option = OPTIONS[name]
        value = getattr(environment.parsed_options, option.field)
        if option.private or (name in useless and not value):
            continue
        default = defaults.get(name, option.default if option.metavar else None)
        help_text = f"{option.help} Default: {default}." if default else option.help
        help_text = re.sub(r"'(\S+)'", r"\1", help_text).rstrip(".")  # the quotes are for a shell
        fields[option.field] = {
            "default_value": "" if value is None else value,
            "help_text": help_text,
        }
    ours = {option.field for option in OPTIONS.values()}
    fields |= {name: field for name, field in offered.items() if name not in ours}
    host = environment.host if environment.host is not None else classes[0].host
    return {
        "extra_options": fields,
        "host": public_url(host or ""),
        "missing_host_warning": False,
        "override_host_warning": False,
        "users": None,  # only the class picker reads it, and a class's host may hold a key
    }


def accepted(form: MultiDict[str, str], offered: dict[str, Any]) -> ImmutableMultiDict[str, str]:
    """Locust would let a form set any option at all, its own included."""
    pairs = form.items(multi=True)
    return ImmutableMultiDict([pair for pair in pairs if pair[0] == "host" or pair[0] in offered])
