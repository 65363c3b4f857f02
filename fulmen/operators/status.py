"""The byte beside each value: Arrow's validity and the ready vector in one.

The order matters. A value is as bad as its worst input, so null and failure both spread with one `max`.
"""

VALID = 0
NULL = 1
OVERFLOW = 2
BAD_CAST = 3
NEGATIVE_POWER = 4

#: The cause of each status that kernels set. A run numbers its other causes, such as a missing field, after these.
CAUSES: tuple[str, ...] = (
    "",
    "",
    "overflow: the result does not fit its type",
    "a value cannot be cast to the type asked for",
    "an integer was raised to a negative power; cast it to float first",
)

LAST_STATUS = 255
