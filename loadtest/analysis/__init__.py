"""Figures and verdicts, as pure functions of a run folder."""
