"""Turns the real world into measurements.

`traces` reads what GPU profilers recorded, and `logs` what benchmarks, servers and sensors wrote.
`live` measures this machine and traces PyTorch modules; it alone needs torch.

Start at `formats.py`, the table of every file format that `inspect`, `calibrate` and
`compare` read. A new importer is a function that reads the file, and a row of that table.
What other tools call their columns, metrics and events is listed in data/profilers.toml.
"""
