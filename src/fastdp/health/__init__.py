"""Whether a device works, and why not: events, readings and cordons become faults."""
