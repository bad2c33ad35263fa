"""A training data set, as far as its lengths decide a job's memory and time.

`records` finds the records of a file, and `fields` the parts of an example in each. `examples`
turns those into lengths, and `batches` pads or packs them as a trainer does.
"""
