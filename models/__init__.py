"""Frozen descriptions of models, hardware, traffic and designs, with their arithmetic and readers.

A description knows its FLOPs and bytes, but never how long they take; that is for `estimators`.
Start with `llm/blocks.py` for what a model is, and `serving/engine_config.py` for one replica.
`base/settings.py` shows how a field of a description becomes an option.
"""
