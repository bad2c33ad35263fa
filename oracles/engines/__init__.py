"""The oracles of vLLM and SGLang: their parsers, their routers, and the scheduler of vLLM."""
