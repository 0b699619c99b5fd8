"""Starting a server for a run, and making sure that it ends with it."""
