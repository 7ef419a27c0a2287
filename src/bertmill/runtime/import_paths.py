"""Finds the directories that another Python process needs on its PYTHONPATH to import the user's modules."""

import site
import sysconfig
from importlib.util import find_spec
from pathlib import Path


def is_installation_directory(directory: Path) -> bool:
    """Return whether `directory` is in this interpreter's standard library or site-packages."""
    roots = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(directory.is_relative_to(root) for root in roots)


def list_import_directories(import_path: str) -> list[Path]:
    """Return the entries of `sys.path` that provide the top-level package of `import_path`, unless it is installed."""
    package_name = import_path.partition(".")[0]
    spec = find_spec(package_name) if package_name else None
    if spec is None:
        return []
    locations = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
    directories = [Path(location).absolute().parent for location in locations]
    return [directory for directory in directories if not is_installation_directory(directory)]
