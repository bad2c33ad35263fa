"""Ideas about training that are no option of `roofcast train`. Each module stands alone."""
