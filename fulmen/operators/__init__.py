"""Nodes, their stable IDs, and the type rule and kernel of every operator. No I/O."""

from collections.abc import Callable

#: Each is called once, if this process ever has to compile a kernel. It stands here, where it needs no NumPy.
before_first_compilation: list[Callable[[], None]] = []
