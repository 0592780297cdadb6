"""NVML, NVIDIA's management library, in a process of its own.

The library can hang or crash, holds every GPU open, and matches only one version of the driver.
Ending the process cures all of those. The daemon imports only `client` and `records`.
"""
