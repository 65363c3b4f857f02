"""Measures a JSON text without building its values, which can take twenty times its size."""

from dataclasses import dataclass

import numpy as np

_STRUCTURE = b'"[]{},:'
_THE_REST = bytes(set(range(256)) - set(_STRUCTURE))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_MARKS_IN_A_BLOCK = 1 << 18


@dataclass(frozen=True)
class JsonSize:
    """Exact for sound JSON. For any other text it holds up to the first fault, where a parser stops."""

    nesting: int
    #: Commas, lists and objects: about one for each value.
    values: int
    #: The commas directly inside an outermost list or object.
    outer_commas: int
    #: How many objects stand inside none, one and two lists or objects.
    objects: tuple[int, int, int]
    #: How many stand deeper.
    deep_objects: int
    #: Those of all objects.
    fields: int


def measure_json(text: bytes) -> JsonSize:
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Two quotes in a row change nothing about what is inside a string, and most strings leave just those.
    marks = np.frombuffer(text.translate(None, _THE_REST).replace(b'""', b""), np.uint8)
    depth = nesting = values = outer_commas = fields = 0
    objects, is_in_string = np.zeros(5, np.int64), False
    for start in range(0, len(marks), _MARKS_IN_A_BLOCK):
        block = marks[start : start + _MARKS_IN_A_BLOCK]
        is_quote = block == ord('"')
        is_text = np.logical_xor.accumulate(is_quote) ^ is_in_string
        is_in_string = bool(is_text[-1])
        is_colon = block == ord(":")
        fields += int(np.count_nonzero(is_colon & ~is_text))
        block = block[~(is_text | is_quote | is_colon)]
        if not len(block):
            continue
        steps = _STEPS[block]
        depths = steps.cumsum(dtype=np.int32) + depth
        depth, nesting = int(depths[-1]), max(nesting, int(depths.max()))
        values += int(np.count_nonzero(steps >= 0))
        outer_commas += int(np.count_nonzero((steps == 0) & (depths == 1)))
        objects += np.bincount(depths[block == ord("{")].clip(0, 4), minlength=5)
    _, first, second, third, deeper = objects.tolist()
    return JsonSize(nesting, values, outer_commas, (first, second, third), deeper, fields)
