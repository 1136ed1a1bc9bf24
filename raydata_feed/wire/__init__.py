"""ZeroMQ transport for Propeller's protocol: arrays in, arrays or an error's text out."""

MOST_REQUEST_BYTES = 256 * 2**20
"""A server's default. It stands here, so that naming it does not import ZeroMQ."""
