"""The command `raydata-feed`: a thin adapter over the public API."""
