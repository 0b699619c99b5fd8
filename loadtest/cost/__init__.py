"""What measured work costs, and how a fleet follows its load."""
