"""Each result as text for a terminal, in a module for each family of commands.

`terms.py` has the words and sentences that several of them share.
"""
