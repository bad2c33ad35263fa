"""The time, power and memory of a serving step."""
