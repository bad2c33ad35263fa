"""The command lines of vLLM and SGLang: written for a sized replica, and read back into options.

Start with `launch.py`. The flags themselves are rows of `data/tools/vllm.toml` and `sglang.toml`,
by release. `table.py` applies the rows in both directions and `syntax.py` handles the text; the
trainers use those two as well.

To add an engine flag:

1. Declare the option in `models/serving/`, if roofcast does not have it yet.
2. Add a row with the option's name to the `settings` of each engine's file, such as
   `{ name = "--block-size", option = "block_tokens" }`. `data/tools/README.md` explains the rows.
   The flag is then printed whenever the option is given, and read back.
3. Only if the flag's value is not the option's own, work it out in `settings.py`, or for one engine
   in `vllm.py` or `sglang.py`.
4. Run `make oracles`, which gives the printed commands to the engines' own parsers.

What an engine does not start with is in the same files, under `refusals`. What it does once it
runs, such as its default limits, is in `data/engines.toml`.
"""
