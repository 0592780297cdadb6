"""What talks to the API server. It is all opt-in, and off the path to the kubelet."""
