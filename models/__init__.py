"""Descriptions of models, hardware, traffic and designs; their arithmetic and readers."""
