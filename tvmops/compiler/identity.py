"""Names a built-in's declaration by its source, so that a call can match a record without TVM."""

import ast
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any


@functools.cache
def source_identity(*functions: Callable[..., Any]) -> str:
    """Hash the functions and all that they name in their own and the shared private modules.

    Comments, docstrings, references and benchmarks are left out: they change no kernel.
    """
    path = Path(inspect.getfile(functions[0]))
    defined: dict[str, ast.stmt] = {}
    for file in (*sorted(path.parent.glob("_[a-z]*.py")), path):
        for statement in ast.parse(file.read_bytes()).body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                defined[statement.name] = statement
            elif isinstance(statement, ast.Assign):
                defined[ast.unparse(statement.targets[0])] = statement
    names = [function.__name__ for function in functions]
    for name in names:
        for node in ast.walk(defined[name]):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                del node.body[0]
            if isinstance(node, ast.Name) and node.id in defined and node.id not in names:
                names.append(node.id)
    text = "\n".join(ast.unparse(defined[name]) for name in sorted(names))
    # Python's versions differ in the quotes and brackets that they print.
    plain = text.translate(str.maketrans("", "", "'\"()"))
    return hashlib.sha256(plain.encode()).hexdigest()[:16]
