"""Feeds into storage: shards, the spilled shuffle, the commit, and checks of what is stored."""
