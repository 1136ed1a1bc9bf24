"""The planners, which choose the rows of each task. `scheduler.prefetch` explains their form."""
