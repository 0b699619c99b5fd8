"""A tune's folder: starting one, and opening one that was stopped, if nothing has changed."""

import fcntl
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from loadtest.config.credentials import read_credentials
from loadtest.config.settings import Flags, parse_settings
from loadtest.config.urls import HIDDEN
from loadtest.config.withholding import public_flags, require_again, withheld_flags
from loadtest.runs import folder, upgrade
from loadtest.runs.digests import of_withheld
from loadtest.runs.provenance import versions
from loadtest.tools.tuning.reading import latency_figure
from loadtest.tools.tuning.records import FORMAT, TUNE, Request, Tune
from servers.errors import SetupError


def claim_folder(out: str | None) -> Path:
    path = folder.claim_folder(out, "tune")
    (path / TUNE).touch()
    (path / folder.REQUESTS).unlink()
    return path


@contextmanager
def held(path: Path) -> Iterator[None]:
    """Two tunes in one folder would take each other's names, and each other's machine."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"The tune in {path} is still running.") from None
        yield
    finally:
        os.close(descriptor)


def new_tune(
    scenario: str,
    flags: Flags,
    vary: Sequence[str],
    candidates_file: str | None,
    locust_flags: Sequence[str],
) -> Tune:
    settings = parse_settings(flags)
    read_credentials(settings)  # for its refusals
    public, withheld, directory = public_flags(flags), withheld_flags(flags), str(Path.cwd())
    files = [scenario, candidates_file, *(flags.get(name) for name in _FILE_FLAGS)]
    request = Request(
        scenario=scenario,
        flags=public,
        vary=list(vary),
        candidates_file=candidates_file,
        locust_flags=list(locust_flags),
        directory=directory,
        keys_hidden=bool(withheld),
        withheld_digests=of_withheld(withheld, directory),
        version=versions()["loadtest"],
        digests={name: digest for name in files if name and (digest := _digest(Path(name)))},
    )
    return Tune(request=request, latency=latency_figure(settings))


def unfinished_tune(path: Path) -> Tune:
    try:
        tune = msgspec.json.decode((path / TUNE).read_bytes(), type=Tune)
    except (OSError, ValueError) as error:
        raise SetupError(f"{path / TUNE} cannot be read ({error}). Start a new tune.") from None
    request = tune.request
    if tune.format > FORMAT:
        raise SetupError(f"{path} is from a newer loadtest. Upgrade to resume it.")
    if tune.complete:
        raise SetupError(f"The tune in {path} is finished, so there is nothing to resume.")
    if upgrade.tuned_otherwise(request.version, request.flags, request.scenario):
        raise SetupError(
            f"The tune in {path} was begun by loadtest 0.1.0, which measured this traffic in "
            "another way. Its page and its runs still open; start a new tune."
        )
    if not Path(request.directory).is_dir():
        raise SetupError(f"The tune was started in {request.directory}, which is gone.")
    for name, digest in request.digests.items():
        if _digest(Path(request.directory, name)) != digest:
            raise SetupError(
                f"{name} has changed since the tune began. Put it back, or start anew."
            )
    return tune


def withheld_names(request: Request) -> list[str]:
    """The flags that `resume` must be given again. Version 0.1 only marked them, but for a host."""
    marked = [name for name, text in request.flags.items() if HIDDEN in text]
    return marked or ["host"] * request.keys_hidden


def flags_with(request: Request, given: Flags, path: Path) -> Flags:
    """The tune's whole flags, from those that were given again."""
    require_again(withheld_names(request), given, path)
    digests = of_withheld(withheld_flags(given), request.directory)
    for name, text in public_flags(given).items():
        same = request.withheld_digests.get(name) in (None, digests.get(name))
        if not (same and (name in withheld_names(request) or text == request.flags.get(name))):
            raise SetupError(
                f"--{name} is not as the tune had it. Give it as it was, or start anew."
            )
    return {**request.flags, **given}


_FILE_FLAGS = ("dataset", "trace", "images", "class-names")


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
