"""Inference engines, and the way to them."""
