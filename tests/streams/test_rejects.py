"""Bad messages are set aside, and can be mended, loaded and erased."""

import json

import pytest

import fulmen as fm
from fulmen.platform.streams import rejects
from tests.support.kafka import logged, stream_of


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_bad_messages_are_mended_and_loaded_once(project, topic, fulmen, tmp_path):
    root, file = ("--project", project.settings.root), tmp_path / "bad.jsonl"
    bad = [{"user": 1, "n": "two"}, b'{"user": 1, "n": 3', b"\xff\xfe", {"usr": 1, "n": 5}, None]
    topic.send({"user": 1, "n": 1}, *bad, {"user": 1, "n": 6}, partition=2, timestamp=1_700_000_000_000, key=b"k")
    status, out, _ = fulmen(*root, "consume", "--until-idle")
    assert status == 0
    assert "Set 5 bad messages aside. The last is at partition 2, offset 5: it has no value" in out
    assert ["set aside: 5" in note for note in project.doctor().notes] == [True]

    assert fulmen(*root, "stream", "rejects", "clicks", file)[1] == f"Wrote 5 messages to {file}.\n"
    assert "exists" in fulmen(*root, "stream", "rejects", "clicks", file)[2]
    lines = lines_of(file)
    assert [(line["partition"], line["offset"], line["key"]) for line in lines] == [(2, n, "k") for n in range(1, 6)]
    assert lines[0]["cause"] == "column \"n\": 'two' is not an int."
    assert lines[2]["base64"] == "//4="
    assert 'Did you mean "usr"?' in lines[3]["cause"]
    lines[0]["value"]["n"] = 2
    lines[1]["text"] += "}"
    write(file, lines)
    status, out, _ = fulmen(*root, "stream", "load", "clicks", file)
    assert (status, "Loaded 2 messages" in out, "line 4: it lacks" in out) == (1, True, True)

    lines[3]["value"] = {"user": 1, "n": 5}
    write(file, lines)
    report = project.load_rejects("clicks", file, discard=True)
    assert (report.loaded, report.skipped, report.discarded, report.still_bad) == (1, 2, 2, {})
    assert project.load_rejects("clicks", file).skipped == 5
    assert logged(project, "clicks", "n") == [1, 6, 2, 3, 5]
    assert {time.timestamp() for time in logged(project, "clicks", "ts")} == {1_700_000_000}
    assert project.engine().get({"user": 1}, features=["total"]).to_dict() == {"total": 17}
    stream = stream_of(project)
    assert (stream["rejected"], stream["set_aside"], stream["last_rejection"]) == (5, 0, None)


@pytest.fixture
def mended(project, topic, tmp_path):
    topic.send({"user": 1, "n": "x"})
    project.consume(until_idle=True)
    project.write_rejects("clicks", file := tmp_path / "bad.jsonl")
    file.write_text(file.read_text().replace('"n": "x"', '"n": 1'))
    return file


def test_a_damaged_file_loads_nothing(project, mended):
    line = mended.read_text()
    for more, cause in {"{": "not valid JSON", '{"user": 1}': 'needs the "id"', line: "the id of line 1"}.items():
        mended.write_text(line + more)
        with pytest.raises(fm.InputError, match=f"line 2: .*{cause}"):
            project.load_rejects("clicks", mended)
    assert (logged(project, "clicks", "n"), stream_of(project)["set_aside"]) == ([], 1)


def test_two_loads_at_once_count_once(project, mended, monkeypatch):
    read_rejects = rejects.read_rejects

    def overtaken(*arguments):
        found = list(read_rejects(*arguments))
        monkeypatch.setattr(rejects, "read_rejects", read_rejects)
        assert project.load_rejects("clicks", mended).loaded == 1
        return found

    monkeypatch.setattr(rejects, "read_rejects", overtaken)
    with pytest.raises(fm.ConflictError):
        project.load_rejects("clicks", mended)
    assert logged(project, "clicks", "n") == [1]


def test_an_erase_reaches_the_messages_that_may_be_the_entitys(project, topic, tmp_path):
    going = [
        {"User": "4711", "n": "x", "page": "private"},
        {"user": "no. 4711", "page": "private"},
        {"usr": 4711, "page": "private"},
        b'{"user": 4711, "page": "private"',
        b"\xff private",
    ]
    staying = [{"user": 5, "n": "x", "page": "4711"}, b'{"user": 47110,']
    topic.send({"user": 4711, "page": "private"}, *going, *staying)
    project.consume(until_idle=True)
    project.write_rejects("clicks", before := tmp_path / "before.jsonl")
    report = project.erase("clicks", user=4711)
    assert report.rows == 1
    assert any("set aside were erased: 5" in note for note in report.notes)
    project.write_rejects("clicks", after := tmp_path / "after.jsonl")
    assert [line["offset"] for line in lines_of(after)] == [6, 7]
    assert project.load_rejects("clicks", before).skipped == 5
    assert project.consume(until_idle=True).streams["clicks"].messages == 0
    files = [path for path in project.settings.data_dir.rglob("*") if path.is_file()]
    assert [path for path in files if b"private" in path.read_bytes()] == []
