"""A plug-in package for tests. `PYTHONPATH=install(folder)` makes its adapter and task visible."""

import shutil
from pathlib import Path


def install(folder, *, broken=False):
    """Lays the package out in `folder` as pip would; `broken` adds plug-ins that fail."""
    folder = Path(folder)
    info = folder / "acme_adapter-1.0.dist-info"
    info.mkdir(parents=True)
    for name in ("acme_adapter.py", "acme_task.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-adapter\nVersion: 1.0\n")
    entries = ["acme = acme_adapter:ADAPTER"]
    if broken:
        entries[:0] = [
            "absent = no_such_module:ADAPTER",
            "mistyped = acme_adapter:MODEL",
            "faulty = acme_adapter:FAULTY",
        ]
    (info / "entry_points.txt").write_text("\n".join(["[loadtest.adapters]", *entries, ""]))
    return str(folder)
