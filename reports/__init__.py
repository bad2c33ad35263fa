"""Plain results into text."""
