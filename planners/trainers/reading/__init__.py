"""The files that people start training jobs with, read into roofcast's options.

Start with `jobs.py`. Nothing in a file is ever run. The steps are:

1. `files.py` opens each file as flat settings and tells its tool. In a script, `commands.py` finds
   the command that starts the job, and how many processes its launcher starts.
2. The tool's reader fills in a `JobRead`, of `results.py`. What a key means, and what the tool does
   without it, are rows of its file in `data/tools/`.
3. `jobs.py` works out what follows from the number of GPUs.

A file may hold secrets. So only the values of modelled settings are ever returned or quoted.
"""
