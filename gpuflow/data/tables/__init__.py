"""Tables and tar shards, read a block of rows at a time."""
