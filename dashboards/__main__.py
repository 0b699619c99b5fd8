"""Writes grafana/dashboards/*.json."""

from pathlib import Path

from dashboards.boards import files

for name, text in files().items():
    path = Path(__file__).resolve().parents[1] / "grafana" / "dashboards" / name
    path.write_text(text, encoding="utf-8")
    print(f"wrote {path}")
