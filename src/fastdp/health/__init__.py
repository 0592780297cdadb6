"""Whether a GPU works, and why not: signals in, faults out."""
