"""Requests: generated workloads, and the readers of traces and logs."""
