import ast
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest

import roofcast

# A folder imports only from those above it, and a part of a folder only from those to its left.
# Modules that no part names come last in their folder.
LAYERS = {
    "data": "",
    "models": "base files hardware replay llm checkpoints ggml benchmarks metrics traffic serving training datasets graphs scenarios records",
    "profilers": "tool_names traces logs live",
    "estimators": "intervals posterior kernel memory serving training graphs traces",
    "sim": "core engine compiled serving metrics training fleet replay",
    "fitting": "solvers rows fits traces commands",
    "planners": "search engines manifests trainers memory trials space screen serving advice training comparison diagnosis analysis sweeps",
    "reports": "formatting text plots",
    "api": "",
    "ideas": "__init__ _rows kernels training systems",
    "cli": "",
}
FOLDERS = list(LAYERS)
MOST_MODULES = 12
HEAVY = {"bs4", "pandas", "sklearn", "scipy", "matplotlib", "simpy", "torch"}


def rank(module):
    _, folder, part, *_ = *module.split("."), "__init__", "__init__"
    if folder not in LAYERS:
        folder = "api"
    parts = LAYERS[folder].split()
    return FOLDERS.index(folder), parts.index(part) if part in parts else len(parts)


def imports(root):
    """Each module of the source, with each roofcast module that it imports."""
    for path in (path for folder in FOLDERS for path in (root / folder).rglob("*.py")):
        module = ".".join(["roofcast", *path.relative_to(root).with_suffix("").parts])
        package = module.rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                home = resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{home}.{alias.name}" for alias in node.names]
                if home in ("roofcast.ideas", "roofcast.data"):
                    names = [home]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            yield from ((module, name) for name in names if name.split(".")[0] == "roofcast")


def test_imports_run_one_way(root):
    edges = set(imports(root))
    assert any(a.startswith("roofcast.sim.engine") and ".estimators." in b for a, b in edges)
    assert sorted((a, b) for a, b in edges if rank(b) > rank(a)) == []


def test_every_package_is_small_and_has_its_place(root):
    for folder in FOLDERS:
        for package in {path.parent for path in (root / folder).rglob("*.py")}:
            modules = [path for path in package.glob("*.py") if path.stem != "__init__"]
            assert len(modules) <= MOST_MODULES, package
            assert ast.get_docstring(ast.parse((package / "__init__.py").read_text())), package
            parts = package.relative_to(root / folder).parts[:1]
            assert set(parts) <= set(LAYERS[folder].split()), package


def test_the_files_that_docs_and_packages_name_exist(root):
    pages = [
        *root.glob("docs/*.md"),
        *(p for f in FOLDERS for p in (root / f).rglob("__init__.py")),
    ]
    folders = [*FOLDERS, "tests", "tools", "benchmarks", "oracles"]
    files = [f"/{path.relative_to(root)}" for f in folders for path in (root / f).rglob("*.*")]
    named = {
        (page.relative_to(root).as_posix(), name)
        for page in pages
        for name in re.findall(r"`([\w/]+\.(?:py|toml|json))`", page.read_text())
        if (page.suffix == ".py" and name.endswith(".py")) or name.split("/")[0] in folders
    }
    assert ("docs/architecture.md", "sim/engine/scheduler.py") in named
    assert [each for each in named if not any(f.endswith(f"/{each[1]}") for f in files)] == []


def test_every_public_name_loads_and_none_is_a_folder():
    assert all(callable(getattr(roofcast, name)) for name in roofcast.__all__)
    assert not set(roofcast.__all__) & set(FOLDERS)


def modules_loaded_by(words):
    program = (
        "import sys; from roofcast.cli.main import main\n"
        f"try: main({words.split()!r})\n"
        "except SystemExit as stop: print(stop.code, *sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    status, *loaded = printed.splitlines()[-1].split()
    assert status == "0"
    return loaded


@pytest.mark.parametrize(
    "words", ["--help", "plan --help", "memory llama-3.1-8b --gpu h100 --engine vllm"]
)
def test_help_and_preflight_load_no_heavy_library(words):
    assert HEAVY.isdisjoint(modules_loaded_by(words))


def test_a_simulation_loads_no_slow_library_that_it_does_not_use():
    words = "simulate llama-3.1-8b --gpu h100 --tp 2 --workload chat --rate 5 --requests 10"
    assert not {"pydantic", *HEAVY - {"simpy"}}.intersection(modules_loaded_by(words))
