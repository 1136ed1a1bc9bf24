"""The compiler, the tasks and the scheduler. Nothing here imports Ray."""
