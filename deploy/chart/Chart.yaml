apiVersion: v2
name: fastdp
description: The node daemon that gives Kubernetes pods their GPUs
type: application
version: 0.3.0
appVersion: 0.3.0
