"""Models of single kernels that only studies need."""
