"""Rewards: the built-in ones, and plug-ins."""
