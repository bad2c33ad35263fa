"""A language model as layers of block kinds, with its operators and sizes."""
