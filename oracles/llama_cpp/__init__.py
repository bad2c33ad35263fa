"""Checks the printed commands against a real llama-server."""
