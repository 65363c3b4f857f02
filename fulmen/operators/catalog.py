"""Every operator, by the name that configs use. Any that a module of this package holds is found."""

from importlib import import_module
from pkgutil import iter_modules

from fulmen import operators
from fulmen.operators.node import Operator

# The first loads Numba, which authoring must not.
_NOT_FAMILIES = ("native", "catalog")

OPERATORS = {
    op.name: op
    for module in iter_modules(operators.__path__)
    if module.name not in _NOT_FAMILIES
    for op in vars(import_module(f"{operators.__name__}.{module.name}")).values()
    if isinstance(op, Operator)
}
