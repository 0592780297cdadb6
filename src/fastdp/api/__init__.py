"""The kubelet's wire formats. `make protos` regenerates the *_pb2 files."""
