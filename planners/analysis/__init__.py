"""Comparisons, sensitivities and studies."""
