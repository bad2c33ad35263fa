"""Timers, links and records that every simulation uses."""
