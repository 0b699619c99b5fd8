"""`loadtest init [DIR]`: copy out the files that users change, leaving any that exist."""

import argparse
import shutil
from pathlib import Path

from loadtest.config.bundled import bundled_folder
from servers.errors import SetupError

# Each bundled folder, and where its files go.
_FOLDERS = {"scenarios": "scenarios", "grafana": "grafana", "examples": "."}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="loadtest init",
        description="Copy out the scenarios, dashboards and examples. Nothing is replaced.",
    )
    parser.add_argument("folder", nargs="?", default=".", type=Path, metavar="DIR")
    folder = parser.parse_args(argv).folder
    for name, place in _FOLDERS.items():
        source = bundled_folder(name)
        for file in sorted(source.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                _copy(file, folder / place / file.relative_to(source))
    print(f"Next: locust -f {folder / 'scenarios' / 'chat.py'}")
    return 0


def _copy(source: Path, target: Path) -> None:
    if target.exists() or target.is_symlink():
        print(f"kept   {target}")
        return
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    except OSError as error:
        raise SetupError(f"Cannot write {target}: {error.strerror}. Name another folder.") from None
    print(f"wrote  {target}")
