"""The public functions that are sources, each of which starts a feed."""
