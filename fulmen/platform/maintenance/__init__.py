"""What keeps the registry, the event log and the online store in step, small and sound."""

from fulmen.platform.maintenance.doctor import DoctorReport, doctor
from fulmen.platform.maintenance.erasure import EraseReport, erase
from fulmen.platform.maintenance.tidying import CompactReport, compact, compact_if_due, conform
from fulmen.platform.maintenance.upkeep import keep_level, keep_level_for

__all__ = [
    "CompactReport",
    "DoctorReport",
    "EraseReport",
    "compact",
    "compact_if_due",
    "conform",
    "doctor",
    "erase",
    "keep_level",
    "keep_level_for",
]
