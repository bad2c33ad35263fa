"""Lets this interpreter run the checkout as it is, with no install and no package index."""

import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from .results import RefusedError

ROOT = Path(__file__).resolve().parents[1]
# The stages and the GPU tests need these beside roofcast's own dependencies.
_FURTHER_PACKAGES = ("torch", "transformers", "accelerate", "peft", "pytest", "hypothesis")
# These would change what is measured, and no row could say so.
_DROPPED = re.compile(r"PYTORCH_(\w+_)?ALLOC_CONF|CUDA_LAUNCH_BLOCKING")


def prepare(scratch: Path, wheels: Path, device: str) -> dict[str, str]:
    """Put roofcast and any missing packages in `scratch`, and return the stages' environment."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    needed = [re.split(r"[^\w.-]", each)[0] for each in project["project"]["dependencies"]]
    if missing := [name for name in (*needed, *_FURTHER_PACKAGES) if not _is_installed(name)]:
        _install(missing, wheels, scratch)
    # Once installed, the folders lie inside the package that api/ becomes.
    folders = project["tool"]["setuptools"]["package-dir"]
    (scratch / "roofcast").mkdir()
    for path in [
        *(ROOT / folders.pop("roofcast")).glob("*.py"),
        *map(ROOT.joinpath, folders.values()),
    ]:
        (scratch / "roofcast" / path.name).symlink_to(path)
    paths = [str(scratch), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    # Where Python has saved no bytecode, and perhaps cannot, each stage would compile torch anew.
    spec = importlib.util.find_spec("torch")
    if spec and spec.cached and not Path(spec.cached).exists():
        own |= {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    if device == "cpu":
        own["CUDA_VISIBLE_DEVICES"] = ""
    # In this order, CUDA's first GPU is also the first that NVML samples.
    own["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return {key: value for key, value in os.environ.items() if not _DROPPED.fullmatch(key)} | own


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def _install(missing: list[str], wheels: Path, target: Path) -> None:
    """Install packages from a folder of wheels, and leave the interpreter's own as they are."""
    names = " ".join(missing)
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    advice = (
        f"{sys.executable} lacks these packages: {names}. Install them, or name another "
        "interpreter with PYTHON=. If this machine has no network, run "
        f"`make wheels PYTHON_VERSION={version} PACKAGES='{names}'` on one that has, and bring "
        "the folder wheels/."
    )
    if not any(wheels.glob("*.whl")):
        raise RefusedError(advice)
    pip = [sys.executable, "-m", "pip", "--isolated", "install", "--no-index", "--no-compile"]
    places = ["--find-links", str(wheels), "--target", str(target)]
    done = subprocess.run([*pip, *places, *missing], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RefusedError(f"{done.stderr.strip()[-1000:]}\n{advice}")
