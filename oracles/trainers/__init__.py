"""The oracles of Megatron-LM, TorchTitan, DeepSpeed and Transformers. Start with `cases.py`."""
