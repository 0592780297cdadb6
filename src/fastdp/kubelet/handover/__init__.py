"""How two instances of fastdp find each other, and pass on the kubelet's connections."""
