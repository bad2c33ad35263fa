"""Turns a change of roofcast's options into a diff against the user's own training config.

`diffs.py` finds the keys, and reads the edited text again to see what job it gives. `texts.py` sets
keys in a text, and keeps its comments and layout. No file is ever written.
"""
