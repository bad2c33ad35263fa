"""Models of training techniques that only studies need."""
