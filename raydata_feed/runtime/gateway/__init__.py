"""The child process that is Ray's driver on behalf of a program, and that program's side of it."""
