"""Builds the compiled simulator, where there is a compiler. `pyproject.toml` has all the rest."""

import runpy

from setuptools import Extension, setup

sources = runpy.run_path("sim/compiled/sources.py")
loop = Extension(
    "roofcast.sim.compiled._loop",
    ["sim/compiled/module.c"],
    depends=[f"sim/compiled/{path.name}" for path in sources["source_files"]()],
    define_macros=[("SOURCES_DIGEST", sources["sources_digest"]())],
    # A fused multiply-add would round differently from Python.
    extra_compile_args=["-O3", "-ffp-contract=off"],
    optional=True,
)
setup(ext_modules=[loop], options={"build_ext": {"force": True}})
