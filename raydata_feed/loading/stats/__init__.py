"""What `Loader.stats` reports: the counters, the figures, the verdict and the table."""
