"""A training data set, as far as its lengths decide a job's memory and time.

`examples` reads the lengths from a file, and `batches` pads or packs them as a trainer does.
"""
