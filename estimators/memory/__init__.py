"""What PyTorch's allocator and runtime add to a count of tensors."""
