"""The time of one operator on one device."""
