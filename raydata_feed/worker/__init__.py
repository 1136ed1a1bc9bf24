"""The compiled program of a feed, and the tasks that run it in a reader."""
