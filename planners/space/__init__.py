"""The serving designs that a plan considers."""
