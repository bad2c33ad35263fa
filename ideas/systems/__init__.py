"""Models of systems and hardware that only studies need."""
