"""From the files that users have to one canonical table, in shards split by student."""
