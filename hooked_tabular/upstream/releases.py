"""Importing one release of a package, when another may be installed under the same name."""

import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from hooked_tabular.upstream.reference import import_alone


def install_command(pin: str) -> str:
    """It installs "name==version" into a folder of that name, where no plain import looks."""
    return f'pip install --no-deps --target "{Path(sysconfig.get_path("purelib"), pin)}" {pin}'


def import_release(pin: str, name: str) -> ModuleType:
    """A module of "name==version", from its own folder or else from a plain installation."""
    package, version = pin.split("==")
    folders = [*(str(Path(entry, pin)) for entry in sys.path), *sys.path]
    for folder in folders:
        if any(found.version == version for found in distributions(name=package, path=[folder])):
            break
    else:
        raise ModuleNotFoundError(f"{pin} is not installed", name=package)
    others = {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] == package}
    try:
        with patch.object(sys, "path", [folder, *sys.path]):
            return import_alone(name)
    finally:
        sys.modules.update(others)
