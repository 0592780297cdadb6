"""PCI devices for virtual machines."""
