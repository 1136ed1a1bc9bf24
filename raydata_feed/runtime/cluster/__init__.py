"""How a process starts or joins a Ray cluster, calls its actors and notices failures."""
