"""Builds the parts of the daemon, and runs the reconciler that decides for them."""
