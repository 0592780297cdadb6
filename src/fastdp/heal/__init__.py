"""`--heal`: moves the pods off a failed GPU, repairs it, and returns it to service."""
