"""What every other package builds on.

`errors` has the one exception that users see, `units` parses quantities as people type them, and
`settings` declares options. `dtypes` and `ops` describe the number formats and the operators in
which all work is counted, and `shipped` reads the data folder. Inside roofcast, everything is in
seconds, bytes, FLOPs and watts.
"""
