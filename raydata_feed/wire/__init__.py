"""ZeroMQ transport for Propeller's protocol: arrays in, arrays or an error's text out."""

MOST_REQUEST_BYTES = 256 * 2**20
"""This is a server's default limit. It is defined here so that using it does not import ZeroMQ."""
