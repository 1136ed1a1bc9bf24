"""The release. It stands apart, so that any package may import it."""

__version__ = "0.1.0"
