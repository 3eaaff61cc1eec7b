"""The embedded engine: an HTTP server over any transformers causal model."""
