"""The command line, the launcher, the supervisor, the RL loop and the run folder."""
