"""Training. `run.train` is the way in. Options are checked and runs planned without torch."""
