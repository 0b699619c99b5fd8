"""What a run may claim: its figures, held against the SLO and the needs of a pass."""
