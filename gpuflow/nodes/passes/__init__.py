"""Work on the whole list of ops, once every node is lowered."""
