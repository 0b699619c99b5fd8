"""Where the scenarios and the Grafana files are: inside a wheel, or at the top of a checkout."""

from pathlib import Path


def bundled_folder(name: str) -> Path:
    package = Path(__file__).resolve().parents[1]
    packed = package / "files_to_copy" / name
    return packed if packed.is_dir() else package.parent / name


def is_bundled(scenario_file: str) -> bool:
    return Path(scenario_file).resolve().parent == bundled_folder("scenarios")
