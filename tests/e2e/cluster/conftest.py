from lab_cluster import cluster, lab  # noqa: F401
from nvidia_lab import install_driver  # noqa: F401
