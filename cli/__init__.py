"""The command line, which is derived from the public functions: parse, call, print.

Start with `app.py`. `parameters.py` turns a function's declared options into Typer's, and
`output.py` prints its answer. No option is named here. A new command is a function in `api/` under
`@command`, and a name in `app.COMMANDS`.
"""
