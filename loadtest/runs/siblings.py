"""A folder whose name is taken becomes NAME-2, so NAME may not be the run that was just made."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from loadtest.runs.folder import Reader
from servers.errors import SetupError


def newer_beside(folder: Path) -> str | None:
    """A sentence that names the newest run made under this folder's name, if that is another."""
    path = folder.resolve()
    name, number = path.name, 1
    if (own := re.fullmatch(r"(.+)-(\d+)", name)) and path.with_name(own[1]).is_dir():
        name, number = own[1], int(own[2])
    ends = {p.name[len(name) + 1 :]: p for p in path.parent.glob(f"{glob.escape(name)}-*")}
    later = {int(end): other for end, other in ends.items() if re.fullmatch(r"\d{1,4}", end)}
    for other in (later[n] for n in sorted(later, reverse=True) if n > number):
        with suppress(SetupError):  # it never started, or is no run at all
            if Reader(other).run().started_at >= Reader(path).run().started_at:
                return f"This reads {folder}, but the newer run {other.name} stands beside it."
    return None
