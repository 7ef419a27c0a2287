"""Shortens the import of torch, Lightning and DeepSpeed, which is most of the start-up time of each rank."""

import gc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# These create about a million long-lived objects, which each garbage collection would traverse.
_LARGE_PACKAGES = ("torch", "pytorch_lightning", "deepspeed")
# Lightning imports torchmetrics, whose plots and text metrics import matplotlib and transformers.
_LAZY_PACKAGE = "torchmetrics"


def install_import_hook() -> None:
    """Apply this module to all later imports. Only the entry point of a process may call this."""
    if _ImportHook not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _ImportHook)


class _ImportHook:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _LARGE_PACKAGES:
            loader_class: type[SourceFileLoader] = _FreezingLoader
        elif name.partition(".")[0] == _LAZY_PACKAGE:
            loader_class = _LazyImportLoader
        else:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = loader_class(name, spec.loader.path)
        return spec


class _FreezingLoader(SourceFileLoader):
    """Pauses garbage collection during the import, and exempts the existing objects from later collections."""

    def exec_module(self, module: ModuleType) -> None:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            super().exec_module(module)
        finally:
            gc.freeze()
            if was_enabled:
                gc.enable()


class _LazyImportLoader(SourceFileLoader):
    """Makes the module import the other modules of its package on first use."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = _LazyPackageModules()
        super().exec_module(module)


class _LazyPackageModules:
    def __contains__(self, name: str) -> bool:
        return name.partition(".")[0] == _LAZY_PACKAGE
