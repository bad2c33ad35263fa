"""The search for the fastest training layout that fits."""
