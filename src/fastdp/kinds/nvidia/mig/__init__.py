"""MIG slices that are made for a claim, and destroyed when it ends."""
