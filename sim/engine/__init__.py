"""One serving engine: its scheduler, KV cache and step loop."""
