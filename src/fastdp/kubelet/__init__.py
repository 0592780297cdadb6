"""Staying registered with the kubelet. Knows nothing of devices."""
