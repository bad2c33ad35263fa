"""Stands mocks in for libraries that the engines import but need only to run a model."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock


class _MockFinder(MetaPathFinder, Loader):
    def __init__(self, packages: tuple[str, ...]) -> None:
        self._prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_mocked = f"{name}.".startswith(self._prefixes)
        return ModuleSpec(name, self, is_package=True) if is_mocked else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return mock.MagicMock(name=spec.name, __version__="0")

    def exec_module(self, module: ModuleType) -> None:
        """A mock has no code to run."""


def mock_packages(*packages: str) -> None:
    """From now on, importing one of these packages or any module inside it gives a mock."""
    from transformers.utils import import_utils

    # Transformers remembers this answer, and would otherwise take the mock for the real library.
    import_utils.is_torchvision_available()
    sys.meta_path.insert(0, _MockFinder(packages))
