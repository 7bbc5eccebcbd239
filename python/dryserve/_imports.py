"""Where a policy's class comes from, so that a saved file can name it for another process."""

from __future__ import annotations

import hashlib
import os
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

from ._errors import InputError


class Origin(NamedTuple):
    """How to find a class again."""

    import_path: str
    """As in `mine.NewestFirst`."""
    absolute_import_path: str
    """As in `/home/me/mine.NewestFirst`. An installed module needs no folder."""


def origin_of(cls: type) -> Origin | None:
    """None if no import gives the class, as for one that is made in a function."""
    module = sys.modules.get(cls.__module__)
    found: object = module
    for part in cls.__qualname__.split("."):
        found = getattr(found, part, None)
    if found is not cls:
        return None

    module_name = _main_name() if cls.__module__ == "__main__" else cls.__module__
    path = f"{module_name}.{cls.__qualname__}"
    folder = _import_folder(module_name, getattr(module, "__file__", None))
    return Origin(path, path if folder is None else f"{folder}/{path}")


def import_class(path: str) -> object:
    """What either path of an `Origin` names. A folder that is not there is passed over."""
    import pkgutil

    folder, _, name = path.rpartition("/")
    # Importing the running script by its name would run it a second time.
    if name.startswith(f"{_main_name()}."):
        name = "__main__" + name.removeprefix(_main_name())
    if folder:
        sys.path.insert(0, folder)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"the policy `{path}` cannot be imported: {error}") from error
    finally:
        if folder:
            sys.path.remove(folder)


def fingerprint(cls: type) -> str:
    """A checksum of the files that define the class and its bases, or else a random value."""
    if origin_of(cls) is None:
        return uuid.uuid4().hex
    digest = hashlib.sha256(cls.__qualname__.encode())
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
            continue
        file = getattr(sys.modules.get(base.__module__), "__file__", None)
        if file is None or not os.path.isfile(file):
            return uuid.uuid4().hex
        digest.update(Path(file).read_bytes())
    return digest.hexdigest()


def _main_name() -> str:
    """The name by which the running script can be imported. A notebook has none but `__main__`."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    if spec is not None:
        return str(spec.name)
    file = Path(getattr(main, "__file__", ""))
    return file.stem if file.suffix == ".py" and "." not in file.stem else "__main__"


def _import_folder(module_name: str, file: str | None) -> str | None:
    """The entry of `sys.path` that a module is under, unless the module is installed."""
    if file is None or module_name == "__main__":
        return None
    path = Path(file).absolute()
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return None
    depth = module_name.count(".") + (path.stem == "__init__")
    if depth >= len(path.parents):
        return None
    folder = path.parents[depth].as_posix()
    # These would be read as the start of the policy's options, or of the next policy.
    return None if ":" in folder or "," in folder else folder
