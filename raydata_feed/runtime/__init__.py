"""The Ray session and the actors. No other package imports Ray."""
