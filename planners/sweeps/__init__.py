"""Grids of scenarios, run in parallel and resumed."""
