"""Files that hold whole arrays: a module for each format."""
