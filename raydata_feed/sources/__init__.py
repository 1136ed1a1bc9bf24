"""Where rows come from: a file for each source, behind the protocols in `protocol`."""
