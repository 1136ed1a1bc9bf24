"""What is done to rows: a file for each step, behind the protocols in `protocol`."""
