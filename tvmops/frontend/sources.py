"""Finds a user's operator by `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from tvmops.errors import Error, InvalidArgumentError
from tvmops.frontend.declaration import Declared, UserOperator


def find(reference: str) -> Declared[...]:
    """Run the file or import the module, once, and return its operator."""
    where, _, name = reference.rpartition(":")
    is_file = where.endswith(".py") or "/" in where
    path = Path(os.path.expanduser(where)).absolute()  # noqa: PTH111
    if is_file and not path.is_file():
        raise InvalidArgumentError(f"{where}: there is no such file.")
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:  # As for a script, the modules beside it can be imported.
        sys.path.append(folder)
    hook = sys.excepthook  # Importing TVM replaces it.
    try:
        module = _run(path) if is_file else importlib.import_module(where)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        raise InvalidArgumentError(
            f"{where}: importing it raised {type(error).__name__}"
            f"{f' at line {lines[-1]}' if lines else ''}: {str(error).rstrip('.')}."
        ) from None
    finally:
        sys.excepthook = hook
    found = getattr(module, name, None)
    if not isinstance(found, Declared):
        held = [key for key, value in vars(module).items() if isinstance(value, Declared)]
        advice = f"It has {', '.join(held)}" if held else "Declare one with @tvmops.operator"
        problem = f"it has no operator named {name!r}" if name else f"name one as {where}:NAME"
        raise InvalidArgumentError(f"{where}: {problem}. {advice}.")
    if isinstance(found, UserOperator) and not found._sealed:
        found._found_by = (find, (f"{path if is_file else where}:{name}",))
    return found


def _run(path: Path) -> ModuleType:
    name = f"_tvmops_source_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:  # Not through the bytecode cache, which misses an edit made within the second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
