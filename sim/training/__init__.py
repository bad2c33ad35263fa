"""Simulations of a training step and of a queue of jobs."""
