"""Tells the code of Python and of the libraries that we test against from a user's own code."""

import functools
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.fx import GraphModule

LIBRARIES = "torch", "transformers", "huggingface_hub", "kernels", "peft", "tensorcast"
GENERATED_FILE = "<string>"  # of the methods that Python writes for a dataclass or a named tuple


def _is_installed(name: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(name).parts)


@functools.lru_cache(maxsize=1024)
def is_library_file(name: str) -> bool:
    """Tell whether a source file belongs to Python itself or to one of the LIBRARIES."""
    path = Path(name)
    for library in LIBRARIES:
        if any(path.is_relative_to(folder) for folder in getattr(sys.modules.get(library), "__path__", ())):
            return True
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(name)
    return name.startswith("<frozen ") or is_standard


def is_library_module(name: object) -> bool:
    """Tell whether a module's name is one of Python's own or lies in one of the LIBRARIES."""
    package = str(name).partition(".")[0]
    return package in LIBRARIES or package in sys.stdlib_module_names


def traces_user_code(module: "GraphModule", traced: Iterable[CodeType] = ()) -> bool:
    """Tell whether Dynamo traced a file of the user's. That finds patched functions, which no module shows.

    A function among `traced` that adds no op to this graph may add some at another size. It counts unless it is an
    installed package's, because the libraries call such helpers.
    """
    traces = {node.meta.get("stack_trace") or "" for node in module.graph.nodes}
    files = {name for trace in traces for name in re.findall(r'^ *File "(.+)", line \d+', trace, re.MULTILINE)}
    files |= {code.co_filename for code in traced if not _is_installed(code.co_filename)} - {GENERATED_FILE}
    return not all(map(is_library_file, files))
