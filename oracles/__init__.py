"""Checks of what roofcast prints against the real engines and trainers. See docs/oracles.md.

Each `*_oracle.py` is a script, which stores its tool's answers for the tests in tests/oracles/.
"""
