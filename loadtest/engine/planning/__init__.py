"""Which stage comes next. Pure functions of the settings and the stages measured so far."""
