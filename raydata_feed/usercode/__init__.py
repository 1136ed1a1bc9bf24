"""Users' functions: how they are named, pickled, fingerprinted and seeded."""
