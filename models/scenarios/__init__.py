"""Whole questions, as TOML files or as flat options: serving runs, training jobs, fleets, studies.

Start with `serving.py`, whose `Scenario` is all that the simulator needs for one run. `fleet.py`,
`training.py`, `jobs.py` and `study.py` each read one other kind of file, with the steps that
`documents.py` and `paths.py` share. No module here lists a description's keys: a new option is a
field of the description that it sets, as `models/base/settings.py` explains.
"""
