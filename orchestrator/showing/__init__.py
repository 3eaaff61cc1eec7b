"""Views of a run for people and their tools. Nothing here can change a run, or end one."""
