"""Probes, metrics, and who uses which GPU. It only reads."""
