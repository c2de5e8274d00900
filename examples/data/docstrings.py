"""Three sentence tasks that need no download, labelled by the code of Python's standard library.

package: which of six packages is this docstring from?
returns: does the function with this docstring return a value?
exception: is this message raised as a ValueError, a TypeError or a RuntimeError?
"""

import ast

import numpy as np

from examples.data.text import library_files

_PACKAGES = {"asyncio", "email", "http", "logging", "unittest", "xml"}
_EXCEPTIONS = {"RuntimeError", "TypeError", "ValueError"}


def load() -> dict[str, tuple[list[str], np.ndarray]]:
    """Each task's distinct sentences, and their labels."""
    found: dict[str, dict[str, str]] = {"package": {}, "returns": {}, "exception": {}}
    for name, path in library_files().items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.FunctionDef() if docstring := ast.get_docstring(node):
                    summary = " ".join(docstring.split("\n\n")[0].split())
                    if name.parts[0] in _PACKAGES:
                        found["package"][summary] = name.parts[0]
                    else:
                        values = (isinstance(n, ast.Return) and n.value for n in ast.walk(node))
                        found["returns"][summary] = "value" if any(values) else "nothing"
                case ast.Raise(ast.Call(ast.Name(kind), [message])) if kind in _EXCEPTIONS:
                    pieces = [n.value for n in ast.walk(message) if isinstance(n, ast.Constant)]
                    if words := " ".join(piece for piece in pieces if isinstance(piece, str)):
                        found["exception"][words] = kind
    return {task: (list(rows), np.array(list(rows.values()))) for task, rows in found.items()}
