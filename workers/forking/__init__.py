"""Child processes that start in milliseconds, forked from a server that has done the imports, and leave nothing."""
