"""What a stage measured, as a pure function of its records. Nothing here passes or fails."""
