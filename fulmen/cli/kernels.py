"""Shortens the first commands on a machine: while one compiles the kernels that it needs, a child compiles others."""

import os
import pkgutil

from fulmen.operators import loader
from fulmen.platform.runtime.process import Channel, ChildProcess

#: Nearly every project needs these. The command comes to them last, so that the two seldom compile the same one.
_COMMON_KERNELS = (
    "fulmen.planner.chunks:read_events",
    "fulmen.planner.scan.filters:select_events",
    "fulmen.planner.scan.filters:group_by_match",
    "fulmen.planner.scan.filters:write_masks",
    "fulmen.planner.program:_load_texts",
    "fulmen.planner.scan.events:form_groups",
    "fulmen.platform.online.histories:_choose_chunks",
)

#: A child ends when it is collected, and so with the command.
_children: list[ChildProcess] = []


def compile_alongside() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cores > 1 and not _children:
        _children.append(ChildProcess(f"{__name__}:_compile"))


def compile_ahead() -> None:
    """For a command that is sure to need kernels. On a new machine, the child starts before the command's imports."""
    if not loader.has_any():
        compile_alongside()


def _compile(_: Channel) -> None:
    for name in _COMMON_KERNELS:
        pkgutil.resolve_name(name).load()
