"""The pre-flight check inside a script, of a Transformers model with its `TrainingArguments`.

`job.py` reads the objects into options and sizes the job. `advice.py` says what to change in the
script's own names.
"""

ASSUMED_LENGTH = "The length of the longest sequence is not known"  # how that warning begins
