"""Readers of benchmark, server and telemetry logs."""
