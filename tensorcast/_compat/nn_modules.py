"""The private parts of `nn.Module` that preparing a model and the engine need."""

import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

Conversion = Callable[[Tensor], Tensor]

# The attributes in which a module keeps its tensors, its children and its forward hooks.
TENSOR_TABLES = "_parameters", "_buffers"
SUBMODULE_TABLE = "_modules"
HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks"
# The attributes that no forward call reads, such as the hooks of `load_state_dict`.
BOOKKEEPING = {*vars(nn.Module()), "_is_hf_initialized"} - {"training", *TENSOR_TABLES, SUBMODULE_TABLE}
PATCHED_BY_DYNAMO = "__init__", "__setstate__", "___needs_generation_tag_patch"  # in nn.Module, at the first call


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return a module's own table of its children."""
    return module._modules


def shallow_copy(module: nn.Module, own_parameters: bool = False) -> Any:
    """Copy a module's attributes and its table of children. By default it shares the tables of tensors and hooks."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **{SUBMODULE_TABLE: dict(children_of(module))})
    if own_parameters:
        vars(copy)["_parameters"] = dict(module._parameters)
    return copy


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Return a module and all modules inside it. It builds no names, so it is several times faster than `modules()`."""
    modules = [root]
    seen = {id(root)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def bypass_hooks(module: nn.Module) -> None:
    """Make calls of a module go straight to its `forward`, past its own hooks and the global ones."""
    module._compiled_call_impl = module.forward


def intercept_conversions(module: nn.Module, handler: Callable[[nn.Module, Conversion], nn.Module]) -> None:
    """Make `.to()`, `.half()` and the like call `handler(module, convert)` and do nothing else."""
    module._apply = types.MethodType(handler, module)  # type: ignore[method-assign]
