"""Serving engines, and the deployment that runs a model on one."""
