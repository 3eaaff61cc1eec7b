"""Faults and their diagnosis, probes and deadlines, limits, process trees, and Prometheus metrics."""
