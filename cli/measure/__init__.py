"""The commands that measure, compare and calibrate."""
