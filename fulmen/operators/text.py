"""The methods under `.str`, as Polars has them. Places and lengths count characters, which are code points."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fulmen.errors import DefinitionError
from fulmen.operators.elementwise import ArrowOverload, Elementwise, Overload
from fulmen.operators.jit import Bytes, inline
from fulmen.operators.node import Params
from fulmen.operators.types import BAD_CAST, NULL, VALID, DType, list_of
from fulmen.operators.values import Pool, copy_bytes, head_bytes, intern, put_pooled_entry, reserve, same_bytes

if TYPE_CHECKING:
    import pyarrow as pa

BOOL, INT, STR = DType.BOOL, DType.INT, DType.STR

_NEEDS_TEXT = "It works on text: convert with .cast(str)."

_CASED = r"\p{Lu}\p{Ll}\p{Lt}"
_IGNORED = r"\p{Mn}\p{Me}\p{Cf}\p{Lm}\p{Sk}'.:\x{B7}\x{2018}\x{2019}"
_FINAL_SIGMA = rf"([{_CASED}][{_IGNORED}]*)\x{{3A3}}([{_IGNORED}]*(?:[^{_CASED}{_IGNORED}]|$))"


def _lower(texts: "pa.Array") -> "pa.Array":
    import pyarrow.compute as pc

    if pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        return pc.ascii_lower(texts)
    # Arrow maps one character to one, which leaves out Unicode's two special cases.
    texts = pc.replace_substring(texts, "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "I\N{COMBINING DOT ABOVE}")
    if pc.any(pc.match_substring(texts, "\N{GREEK CAPITAL LETTER SIGMA}")).as_py():
        texts = pc.replace_substring_regex(texts, _FINAL_SIGMA, "\\1\N{GREEK SMALL LETTER FINAL SIGMA}\\2")
    return pc.utf8_lower(texts)


LOWER = Elementwise(
    name="lower", spelling=".str.lower()", advice=_NEEDS_TEXT, overloads=[ArrowOverload((STR,), STR, _lower)]
)


@inline
def _starts_character(byte: int) -> bool:
    return byte & 0xC0 != 0x80


@inline
def _count_characters(text: Bytes) -> int:
    count = 0
    for place in range(len(text)):
        count += _starts_character(text[place])
    return count


TEXT_LEN = Elementwise(
    name="text_len",
    spelling=".str.len()",
    advice=_NEEDS_TEXT,
    overloads=[Overload((STR,), INT, inline(lambda text: (_count_characters(text), VALID)), reads_bytes=True)],
)


@inline
def _skip(text: Bytes, place: int, characters: int) -> int:
    """The place so many characters on, or else the end."""
    while characters > 0 and place < len(text):
        place += 1
        characters -= place == len(text) or _starts_character(text[place])
    return place


@inline
def _slice(
    text: Bytes, valid: bool, offset: int, offset_valid: bool, length: int, length_valid: bool, pool: Pool
) -> tuple[int, int]:
    if not (valid and offset_valid):
        return 0, NULL
    if length < 0:
        return 0, BAD_CAST
    if offset < 0:
        offset += _count_characters(text)
    start = _skip(text, 0, offset)
    stop = _skip(text, start, length + min(offset, 0)) if length_valid else len(text)
    return intern(pool, text[start:stop]), VALID


SLICE = Elementwise(
    name="slice",
    spelling=".str.slice()",
    advice="It works on text, with ints for the offset and the length.",
    sees_nulls=True,
    overloads=[Overload((STR, INT, INT), STR, _slice, reads_bytes=True, writes_bytes=True)],
)


@inline
def _find(text: Bytes, part: Bytes, start: int) -> int:
    """The first place from `start` on where a part that is not empty stands, or else the end."""
    for place in range(start, len(text) - len(part) + 1):
        if text[place] == part[0] and same_bytes(text[place : place + len(part)], part):
            return place
    return len(text)


@inline
def _end_of_piece(text: Bytes, separator: Bytes, start: int) -> int:
    return _find(text, separator, start) if len(separator) else _skip(text, start, 1)


@inline
def _split(text: Bytes, separator: Bytes, pool: Pool) -> tuple[int, int]:
    pieces = start = 0
    while start < len(text) + min(len(separator), 1):
        pieces, start = pieces + 1, _end_of_piece(text, separator, start) + len(separator)
    end = head_bytes(pieces)
    draft = reserve(pool, end + len(text))
    if len(draft) < end + len(text):
        return 0, VALID
    start = 0
    for piece in range(pieces):
        stop = _end_of_piece(text, separator, start)
        end, start = put_pooled_entry(draft, piece, text[start:stop], 1, end), stop + len(separator)
    return intern(pool, draft[:end]), VALID


SPLIT = Elementwise(
    name="split",
    spelling=".str.split()",
    advice=_NEEDS_TEXT,
    overloads=[Overload((STR, STR), list_of(STR), _split, reads_bytes=True, writes_bytes=True)],
)


@inline
def _has_part(text: Bytes, part: Bytes) -> tuple[bool, int]:
    return len(part) == 0 or _find(text, part, 0) < len(text), VALID


HAS_PART = Elementwise(
    name="has_part",
    spelling=".str.contains()",
    advice=_NEEDS_TEXT,
    overloads=[Overload((STR, STR), BOOL, _has_part, reads_bytes=True)],
)


def _on_two_texts(name: str, rule: Callable[[Bytes, Bytes], tuple[bool, int]]) -> Elementwise:
    overloads = [Overload((STR, STR), BOOL, inline(rule), reads_bytes=True)]
    return Elementwise(name=name, spelling=f".str.{name}()", advice=_NEEDS_TEXT, overloads=overloads)


STARTS_WITH = _on_two_texts("starts_with", lambda text, part: (same_bytes(text[: len(part)], part), VALID))
ENDS_WITH = _on_two_texts(
    "ends_with", lambda text, part: (same_bytes(text[max(0, len(text) - len(part)) :], part), VALID)
)


@inline
def _join(left: Bytes, right: Bytes, pool: Pool) -> tuple[int, int]:
    draft = reserve(pool, len(left) + len(right))
    if len(draft) < len(left) + len(right):
        return 0, VALID
    copy_bytes(left, draft)
    copy_bytes(right, draft[len(left) :])
    return intern(pool, draft), VALID


CONCAT = Elementwise(
    name="concat",
    spelling="+",
    advice="It adds two numbers, or joins two texts: convert one side with .cast().",
    overloads=[Overload((STR, STR), STR, _join, reads_bytes=True, writes_bytes=True)],
)


def _match(texts: "pa.Array", pattern: str) -> "pa.Array":
    import pyarrow.compute as pc

    return pc.match_substring_regex(texts, pattern)


def _check_pattern(params: Params, dtype: DType) -> None:
    import pyarrow as pa

    try:
        _match(pa.array([""]), params["pattern"])
    except pa.ArrowException as error:
        raise DefinitionError(f"{params['pattern']!r} is not a pattern in RE2's syntax. {error}") from None


MATCHES = Elementwise(
    name="matches",
    spelling=".str.contains()",
    advice=_NEEDS_TEXT,
    params={"pattern": str},
    check_params=_check_pattern,
    overloads=[ArrowOverload((STR,), BOOL, _match)],
)
