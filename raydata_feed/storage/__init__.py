"""Listing, reading and atomic writing on `pyarrow.fs`, with retries where a failure may pass."""
