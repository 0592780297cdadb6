"""What exists: one module for each kind of device. None knows of gRPC or Kubernetes."""
