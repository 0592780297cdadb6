"""Who holds what, the gate that grants devices, and what a container gets."""
