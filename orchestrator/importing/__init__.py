"""`import-args`: slime's flags as a config."""
