"""Arrow reads simple blocks, and Python's strict reader the others. No row may be lost or changed between the two."""

import io

import pytest

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.platform.ingest.csv import read_csv, read_lines
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.rows import ColumnSelection

pytestmark = pytest.mark.parametrize("block_bytes", [1, 20, 2**20])


def split(content, block_bytes, **options):
    """The good rows' names, and the broken rows' text, by line."""

    def lines():
        return read_lines("rows.csv", io.BytesIO(content), None, block_bytes)

    wanted, good, broken = ColumnSelection({"name": DType.STR, "count": DType.INT}), {}, {}
    for block in read_csv("rows.csv", lines, wanted, ReadOptions(**options), {}):
        good |= {block.number(row): name for row, name in enumerate(block.columns["name"].to_pylist())}
        broken |= {row.number: row.text for row in block.broken}
    return good, broken


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("bad", ['"b"c,2', '"b" "c",2', '"open,2', '"b",2,3', 'b,"2'])
def test_a_bad_line_costs_no_other_row(block_bytes, bad, end):
    content = end.join([b"name,count", b'"a",1', b"", bad.encode(), b"c,3", b",", b'"d,e",4'])
    assert split(content, block_bytes) == ({2: "a", 5: "c", 7: "d,e"}, {4: bad})


@pytest.mark.parametrize(
    ("content", "options", "text"),
    [(b'name, count\n"a b", 1, 2', {}, '"a b", 1, 2'), (b'name,count\n"a,b",1', {"quoting": "none"}, '"a,b",1')],
)
def test_a_broken_row_keeps_its_text_as_it_came(block_bytes, content, options, text):
    assert split(content, block_bytes, **options) == ({}, {2: text})


def test_spaces_and_escapes_inside_a_cell_of_several_lines_are_its_text(block_bytes):
    content = b'name, count\n"a\\" , b\n c, \\\\ \\"d\\"" , 1\n e\\\\, 2'
    assert split(content, block_bytes) == ({2: 'a" , b\n c, \\ "d"', 4: "e\\\\"}, {})


def test_a_cell_may_be_longer_than_pythons_usual_limit(block_bytes):
    name = "a" * 200_000 + "\nb"
    assert split(f'name,count\n"{name}",1\nc,2'.encode(), block_bytes) == ({2: name, 4: "c"}, {})


def test_damaged_utf16_is_refused_with_its_line(block_bytes):
    with pytest.raises(InputError, match="line 3: this is not UTF-16"):
        split("name,count\ra,1\r".encode("utf-16") + b"\x00\xdc" + "b,2".encode("utf-16-le"), block_bytes)
