"""Training. `run.train` is the way in.

A run has three types: the `RunConfig` that was asked, the `RunPlan` that was decided, and the `RunState` where it
stands. A `Task` knows the data and the objective, and the `Trainer` takes the steps.
"""
