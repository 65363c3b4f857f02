"""These now live in `fulmen.planner.arrow`."""

from fulmen.planner.arrow import ARROW_TYPES, arrow_type, bits, is_valid, pack, parts_of_binary, unpack, words_of

__all__ = ["ARROW_TYPES", "arrow_type", "bits", "is_valid", "pack", "parts_of_binary", "unpack", "words_of"]
