"""The time, power and memory of one operator or one step, given a calibration."""
