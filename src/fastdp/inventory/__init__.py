"""What exists: the kind interface, placement, and the snapshot's records."""
