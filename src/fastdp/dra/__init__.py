"""Dynamic Resource Allocation, over snapshots. Imported only with --dra."""
