"""Simulations of a cluster under autoscaling, power caps and failures."""
