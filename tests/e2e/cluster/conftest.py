from lab_cluster import cluster, lab  # noqa: F401
