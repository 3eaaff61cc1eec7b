"""Turning prompts into scored samples."""
