"""What a feed says, as plain immutable data. Nothing here runs a task or user code."""
