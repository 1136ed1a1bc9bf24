"""Writing a feed to storage: shards, the shuffle on disk, the commit, and checks of stored data."""
