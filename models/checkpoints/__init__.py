"""Readers that turn a model's name or files into an `Architecture`. No weight is ever read.

Start at `load_model` in `catalogue.py`, which finds a built-in model, a local file or folder, or a
Hugging Face id. Every source ends up as a config.json that `hf_reader.py` reads; a GGUF header is
translated into one first. A config of an unknown family goes to `derived/` instead.

A new model family that is made of known blocks is an entry in `data/families.toml`. Another
spelling of a config key goes in `data/checkpoints.toml`, a new quantisation format in
`quantisation.py`, and the reader of a new block kind in `layers/`.
"""
