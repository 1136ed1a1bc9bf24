"""A teacher's replica actors, and the router that gives them requests."""
