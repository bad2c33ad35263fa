"""Ideas about serving systems, hardware and the data centre. Each module stands alone."""
