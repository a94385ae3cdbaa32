"""A run from files to results, for the command line, Python and Ray alike."""
