"""Every command but the daemon itself."""
