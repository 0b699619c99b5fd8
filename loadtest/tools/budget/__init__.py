"""A plan file in, a budget out: plan.py reads, figures.py is the JSON, render.py prints."""
