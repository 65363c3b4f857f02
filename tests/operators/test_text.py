"""The methods under `.str`, against Polars, and `fm.hash`."""

import itertools

import polars as pl
import pytest

import fulmen as fm
from tests.operators.test_operators import assert_like_polars, assert_table
from tests.oracle.operators import cross
from tests.oracle.values import INT_MAX, INT_MIN
from tests.support.harness import FAILED, compute

TEXTS = ["", "a", "a,b", ",a,,b,", "aaa", "héllo wörld", "\U0001f600,e\u0301", "a.b*", "a\0b", "x" * 5000 + ",y", None]


def test_lower_is_like_polars():
    texts = ["", "ABC", "Straße ẞ", "İSTANBUL I", "ΟΔΟΣ", "Σ", "ΑΣ ΒΣ. ΣΑΣΣ", "ΑΣ'Α", "Α\u0301Σ\u0301", "ǅ Ⱥ", None]  # noqa: RUF001
    assert_like_polars(lambda text: text.str.lower(), texts, polars_function=lambda text: text.str.to_lowercase())
    assert_table(lambda text: text.str.lower(), [str], [("A-Z", "a-z"), (None, None)])


def test_slice_is_like_polars():
    offsets, lengths = [0, 1, 2, 99, -1, -3, -5, -99, None], [0, 1, 3, 99, None]
    assert_like_polars(lambda text, offset, length: text.str.slice(offset, length), TEXTS, offsets, lengths)


def test_slice_at_the_ends_of_the_ints():
    table = [("abc", INT_MAX, INT_MAX, ""), ("abc", INT_MIN, INT_MAX, "ab"), ("abc", 1, INT_MAX, "bc")]
    assert_table(
        lambda text, offset, length: text.str.slice(offset, length), [str, int, int], [*table, ("a", 0, -1, FAILED)]
    )


def test_split_is_like_polars():
    rows = list(itertools.product(TEXTS, [",", "", "aa", "ö", ",,", None]))
    expected = pl.DataFrame(rows, ["text", "by"], orient="row").select(pl.col("text").str.split(pl.col("by")))
    assert compute(lambda text, by: text.str.split(by), [str, str], rows) == expected.to_series().to_list()


def test_contains_is_literal():
    assert_like_polars(
        lambda text, part: text.str.contains(part),
        TEXTS,
        ["", "a", ".", "b*", "wörld", "\0", "aaaa", None],
        polars_function=lambda text, part: text.str.contains(part, literal=True),
    )


@pytest.mark.parametrize("pattern", ["", "^a.b$", "(?i)W.RLD", r"\p{So}"])
def test_a_regular_expression_is_like_polars(pattern):
    assert_like_polars(lambda text: text.str.contains(pattern, literal=False), TEXTS)


def test_a_hash_never_changes():
    assert compute(lambda text, number: fm.hash(text, number, 1.5), [str, int], [("a", 1)]) == [8025432894328983487]
    assert cross("a", 1, 1.5) == 8025432894328983487


def test_a_hash_tells_order_and_boundaries_apart():
    rows = [("a", "b"), ("b", "a"), ("ab", ""), ("", "ab"), ("a", "a"), ("b", "b"), ("", "")]
    *hashes, with_null = compute(fm.hash, [str, str], [*rows, ("a", None)])
    assert len(set(hashes)) == len(rows)
    assert with_null is None
