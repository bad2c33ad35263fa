"""A replayed trace as text. `diagnosis.py` is the whole, and `measured.py` the recorded figures."""
