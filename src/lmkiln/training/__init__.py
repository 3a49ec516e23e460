"""Training. `run.train` is the way in; it and the planning modules import torch only when they need it."""
