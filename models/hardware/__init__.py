"""GPUs, the memories and links around them, and their prices."""
