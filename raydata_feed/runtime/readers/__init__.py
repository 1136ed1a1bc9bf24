"""The reader actor, and the pool that keeps some of them running."""
