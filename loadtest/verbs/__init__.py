"""The verbs of the `loadtest` command: arguments in, exit code out."""
