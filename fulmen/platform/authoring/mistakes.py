"""Turns an author's slips, which Python would let pass or explain badly, into errors that say what to write."""

from typing import ClassVar, NoReturn

from fulmen.errors import DefinitionError, suggestion


class NotAValue:
    """What an author holds on the way to a value. Used as one, it raises: by default Python would compare it by
    identity and call it true, and a constant would ship."""

    __slots__ = ()
    #: How to get a value from it.
    _advice: ClassVar[str]

    def _refuse(self, *operands: object) -> NoReturn:
        raise DefinitionError(f"{self!r} is not a value. {self._advice}")

    def _operate(self, *operands: object) -> NoReturn:
        self._refuse()

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _operate
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __neg__ = _operate
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _operate
    __and__ = __or__ = __rand__ = __ror__ = __invert__ = _operate
    __hash__ = object.__hash__


class UnknownNameError(DefinitionError, AttributeError):
    """An AttributeError too, so that hasattr() and notebooks keep working."""


def no_such_method(called: str, owner: type, name: str) -> UnknownNameError:
    methods = [method for method in dir(owner) if not method.startswith("_")]
    return UnknownNameError(f'{called} has no method "{name}".{suggestion(name, methods)}')
