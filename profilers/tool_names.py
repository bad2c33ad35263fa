"""Other tools' names for the columns, metrics and events that are read."""

from ..models.base.shipped import shipped_toml

TOOL_NAMES = shipped_toml("profilers.toml")
"""The tables of data/profilers.toml, which explains each of them."""
