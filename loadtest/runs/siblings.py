"""A folder whose name is taken becomes NAME-2, so NAME may not be the run that was just made."""

import re
from pathlib import Path

from loadtest.runs.folder import Reader
from servers.errors import SetupError


def newer_beside(folder: Path) -> str | None:
    """A sentence that names the newest run made under this folder's name, if that is another."""
    path = folder.resolve()
    name, number = path.name, 1
    if (own := re.fullmatch(r"(.+)-(\d+)", name)) and path.with_name(own[1]).is_dir():
        name, number = own[1], int(own[2])
    try:
        later = {
            int(found[1]): other
            for other in path.parent.iterdir()
            if (found := re.fullmatch(rf"{re.escape(name)}-(\d{{1,4}})", other.name))
        }
    except OSError:
        return None
    for other in (later[n] for n in sorted(later, reverse=True) if n > number):
        try:
            if Reader(other).run().started_at >= Reader(path).run().started_at:
                return f"This reads {folder}, but the newer run {other.name} stands beside it."
        except SetupError:
            continue  # it never started, or is no run at all
    return None
