"""Trainer ranks, and the RL loss."""
