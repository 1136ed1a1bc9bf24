"""ZeroMQ transport for Propeller's protocol: arrays in, arrays or an error's text out."""
