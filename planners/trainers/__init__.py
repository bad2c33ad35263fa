"""The settings of training frameworks: written for a sized job, and read back into options.

Start with `launch.py`. Each tool's settings, refusals and omissions are rows of its file in
`data/tools/`, which `planners/engines/table.py` applies in both directions. Its class here has the
facts that take arithmetic, as attributes that the rows name, and the layout of what is printed.
A search makes thousands of trainers, so a fact that is slow to work out is a property.

A new setting is one row. A new trainer is a file of rows, a subclass of `Trainer`, and an entry in
`launch.py`.
"""
