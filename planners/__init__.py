"""Searches and comparisons, which call the estimators and the simulator many times.

Start with `serving/plan.py`, which answers `roofcast plan`. It lists candidates with `space`, tests
them with `trials`, and prints the winners' commands with `engines`. `training` and `trainers` do
the same for `roofcast train`, and `memory` answers `roofcast memory`. `analysis` and `sweeps` run
whole scenarios repeatedly.
"""
