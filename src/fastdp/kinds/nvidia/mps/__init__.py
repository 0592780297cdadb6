"""NVIDIA's Multi-Process Service (MPS), which holds each process to a share of its GPU.

The daemon says which control daemons it wants, and `fastdp mps` runs them. That is a process of its
own, so that their clients outlive an update or a crash. The two talk only through `board`.
"""
