"""A training job, its cluster and the work of each rank."""
