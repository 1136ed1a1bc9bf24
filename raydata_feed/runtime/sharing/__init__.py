"""The service through which several ranks share one pool of readers."""
