"""The device plugin API, over snapshots."""
