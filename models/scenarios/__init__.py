"""Scenario files, which hold a whole question as TOML."""
