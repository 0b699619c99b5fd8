"""A tune's folder: starting one, and opening one that was stopped, if nothing has changed."""

import fcntl
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from loadtest.config.credentials import public_flags, read_credentials
from loadtest.config.settings import Flags, parse_settings
from loadtest.runs import folder
from loadtest.tuning.reading import latency_figure
from loadtest.tuning.records import FORMAT, TUNE, Request, Tune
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
    public = public_flags(flags, read_credentials(settings))
    files = [scenario, candidates_file, *(flags.get(name) for name in _FILE_FLAGS)]
    request = Request(
        scenario=scenario,
        flags=public,
        vary=list(vary),
        candidates_file=candidates_file,
        locust_flags=list(locust_flags),
        directory=str(Path.cwd()),
        keys_hidden=public != dict(flags),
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
    if request.keys_hidden:
        raise SetupError(
            "The tune's flags held a key, which is never stored, so it cannot be resumed. Start a "
            "new one with the key in a variable: --api-key-env NAME, or ${NAME} in a --header."
        )
    if not Path(request.directory).is_dir():
        raise SetupError(f"The tune was started in {request.directory}, which is gone.")
    for name, digest in request.digests.items():
        if _digest(Path(request.directory, name)) != digest:
            raise SetupError(
                f"{name} has changed since the tune began. Put it back, or start anew."
            )
    return tune


_FILE_FLAGS = ("dataset", "images", "class-names")


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
