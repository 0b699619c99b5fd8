"""The source of grafana/dashboards/. `python -m dashboards` writes the JSON again."""
