"""Turns a change of roofcast's options into a diff against the user's own training config.

Start with `diffs.py`. `keys.py` finds the tool's keys for the change, and `texts.py` sets them in
the file's text, with its comments and layout kept. That text is then read again, to see what job it
really gives. No file is ever written.
"""
