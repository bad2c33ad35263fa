"""Operator graphs of workloads that are not language models."""
