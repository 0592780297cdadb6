"""Threads, logs and probes' bookkeeping. It knows nothing of devices."""
