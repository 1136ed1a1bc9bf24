"""Argument checks, timing and waiting, which every other package may use."""
