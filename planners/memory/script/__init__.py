"""The pre-flight check inside a script, of a Transformers model with its `TrainingArguments`.

`objects.py` tells the objects apart, `reading.py` reads them into options, and `job.py` sizes the
job. `advice.py` says what to change in the script's own names.
"""

ASSUMED_LENGTH = "The length of the longest sequence is not known"  # how that warning begins
