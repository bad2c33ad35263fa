"""Measurement tables into calibrations, and replays of measured runs."""
