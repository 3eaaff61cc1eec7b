"""Prompts: read and checked once, copied into the run folder, and drawn in an order that the seed decides."""
