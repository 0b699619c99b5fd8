"""Finds adapters, by name or by asking a running server what it is."""

import logging
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import entry_points

from servers.adapter import Adapter, Get
from servers.errors import SetupError

ENTRY_POINT = "loadtest.adapters"
# In the order they are tried. The simulator imitates vLLM, so it comes before it.
_BUILT_IN = (
    "simulator",
    *(f"adapters.{name}" for name in ("vllm", "llamacpp", "sglang", "openai", "onnx", "oip")),
)
_SPELLINGS = {"llamacpp": "llama.cpp"}

_log = logging.getLogger(__name__)


def names() -> list[str]:
    """Every adapter that can be used, plug-ins included."""
    return sorted({adapter.name for adapter in _adapters()})


def find(name: str) -> Adapter:
    """The adapter of that name. A plug-in may replace a built-in one."""
    wanted = _SPELLINGS.get(name.lower(), name.lower())
    plug_ins, broken = _plug_ins()
    for adapter in _adapters(plug_ins):
        if adapter.name.lower() == wanted:
            return adapter
    raise SetupError(
        " ".join([f"Unknown server {name!r}. Choose one of: {', '.join(names())}.", *broken])
    )


def detect(get: Get, protocol: str) -> Adapter:
    """The first adapter that recognises the server, or else the protocol's generic one.

    That is the adapter named after the protocol, or a bare one for a protocol that has none.
    """
    plug_ins, broken = _plug_ins()
    for problem in broken:
        _log.warning(problem)
    for adapter in _adapters(plug_ins):
        try:
            if adapter.protocol == protocol and adapter.recognise(get):
                return adapter
        except Exception as error:  # One adapter's fault must not hide the others.
            _log.warning("The %s adapter failed to check the server: %r", adapter.name, error)
    generic = (adapter for adapter in _adapters(plug_ins) if adapter.name == protocol)
    return next(generic, Adapter(name=protocol, protocol=protocol, ready_path="/"))


def _adapters(plug_ins: list[Adapter] | None = None) -> Iterator[Adapter]:
    yield from _plug_ins()[0] if plug_ins is None else plug_ins
    for name in _BUILT_IN:
        module = import_module(f"servers.{name}")
        yield from module.ADAPTERS if hasattr(module, "ADAPTERS") else [module.ADAPTER]


def _plug_ins() -> tuple[list[Adapter], list[str]]:
    """The plug-ins that load, and a sentence about each that does not."""
    adapters, broken = [], []
    for entry in entry_points(group=ENTRY_POINT):
        try:
            adapter = entry.load()
            if not isinstance(adapter, Adapter):
                raise TypeError(f"{entry.value} is not a servers.adapter.Adapter")
        except (Exception, SystemExit) as error:
            broken.append(f"The plug-in {entry.name!r} did not load: {error!r}.")
        else:
            adapters.append(adapter)
    return adapters, broken
