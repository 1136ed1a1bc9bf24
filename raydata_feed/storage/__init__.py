"""Listing, reading and atomic writing on `pyarrow.fs`, with retries of transient failures."""
