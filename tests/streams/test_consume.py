"""Each message counts once, whatever becomes of consumers, brokers and topics."""

import json
import subprocess
import sys
import threading
from datetime import UTC, datetime
from itertools import pairwise

import pytest

import fulmen as fm
from fulmen.jobs import consume
from fulmen.platform.eventlog.schema import stream_offsets
from fulmen.platform.stores import Stores
from fulmen.platform.streams import offsets
from fulmen.platform.streams.kafka import Fetched, TopicReader
from tests.manual.pages import ROOT
from tests.streams.conftest import DEFINITIONS
from tests.support.kafka import Broker, consuming, logged, stream_of, with_streams
from tests.support.servers import PATIENCE, wait_until


def clicks(numbers, **more):
    return [{"user": n % 7, "n": n, "ts": f"2025-03-01T10:{n % 60:02}:00Z"} | more for n in numbers]


def numbers(project):
    return sorted(logged(project, "clicks", "n"))


def read(project):
    return project.consume(until_idle=True).streams["clicks"]


def test_a_stream_starts_at_the_oldest_message_and_goes_on_from_its_last(project, topic, fulmen):
    assert stream_of(project)["lag"] is None
    topic.send(*clicks(range(20)), partition=None)
    status, out, _ = fulmen("--project", project.settings.root, "consume", "--until-idle")
    assert (status, out) == (0, "Read 20 messages, and added 20 rows to clicks.\n")
    assert read(project).messages == 0
    topic.send(*clicks([21]))
    _, out, _ = fulmen("--project", project.settings.root, "consume", "clicks", "--until-idle", "--json")
    assert json.loads(out)["streams"]["clicks"]["rows"] == 1
    assert project.engine().get({"user": 0}, features=["count", "total"]).to_dict() == {"count": 4, "total": 42}
    stream = stream_of(project)
    assert [stream[name] for name in ("consumers", "partitions", "lag", "messages", "error")] == [0, 4, 0, 21, None]
    assert project.doctor().ok


def test_a_message_with_no_time_takes_kafkas(project, topic):
    topic.send({"user": 1, "n": 1}, *clicks([2]), timestamp=1500)
    read(project)
    assert logged(project, "clicks", "ts") == [
        datetime(1970, 1, 1, 0, 0, 1, 500_000, UTC),
        datetime(2025, 3, 1, 10, 2, tzinfo=UTC),
    ]


@pytest.mark.slow
def test_a_hundred_kills_lose_and_double_nothing(project, topic):
    count = 6000
    topic.send(*(b"{" if n % 25 == 0 else row for n, row in enumerate(clicks(range(count)))), partition=None)
    command = [sys.executable, "-m", "tests.support.killed_consumers", project.settings.root]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 0, ended.stderr
    steps = [later - earlier for earlier, later in pairwise(map(int, ended.stdout.split()))]
    # Some died before their first commit, and some after it.
    assert min(steps) == 0 < max(steps)
    assert read(project).messages
    good = [n for n in range(count) if n % 25]
    assert numbers(project) == good
    stream = stream_of(project)
    assert (stream["messages"], stream["rejected"], stream["set_aside"]) == (count, count // 25, count // 25)
    at, engine = "2025-03-02T00:00:00Z", project.engine()
    served = [engine.get({"user": user}, at=at, features=["total"]).to_dict()["total"] for user in range(7)]
    backfilled = project.backfill([{"user": user, "ts": at} for user in range(7)], features=["total"])
    assert served == backfilled["total"].to_pylist() == [sum(n for n in good if n % 7 == user) for user in range(7)]
    assert project.doctor().ok


def test_a_zombie_commits_nothing(project, topic, monkeypatch):
    topic.send(*clicks(range(8)), b"{", partition=0)
    commit = consume.commit

    def overtaken(*arguments, **keywords):
        monkeypatch.setattr(consume, "commit", commit)
        assert read(fm.Project(project.settings.root)).messages == 9
        return commit(*arguments, **keywords)

    monkeypatch.setattr(consume, "commit", overtaken)
    assert read(project).messages == 0
    assert (numbers(project), stream_of(project)["set_aside"]) == (list(range(8)), 1)


def test_a_commit_that_only_seems_to_fail_counts_once(project, topic, monkeypatch):
    commit = consume.commit

    def unsure(*arguments, **keywords):
        monkeypatch.setattr(consume, "commit", commit)
        commit(*arguments, **keywords)
        raise fm.StorageError("The connection was lost.")

    monkeypatch.setattr(consume, "commit", unsure)
    topic.send(*clicks(range(3)))
    with consuming(project):
        wait_until(lambda: stream_of(project)["messages"] == 3)
        topic.send(*clicks([3]))
        wait_until(lambda: stream_of(project)["messages"] >= 4 and not stream_of(project)["error"])
    assert numbers(project) == [0, 1, 2, 3]


def test_consumers_share_out_the_partitions_and_take_over(bare, topic, monkeypatch):
    project = with_streams(bare, "lease_seconds = 1", clicks=topic)
    assigned, assign = {}, TopicReader.assign

    def note(self, starts):
        assigned[threading.get_ident()] = set(starts)
        assign(self, starts)

    monkeypatch.setattr(TopicReader, "assign", note)
    with consuming(project):
        with consuming(fm.Project(project.settings.root)):
            wait_until(lambda: sorted(map(sorted, assigned.values())) == [[0, 2], [1, 3]])
            topic.send(*clicks(range(40)), partition=None)
            wait_until(lambda: stream_of(project)["messages"] == 40)
        topic.send(*clicks(range(40, 80)), partition=None)
        wait_until(lambda: stream_of(project)["messages"] == 80)
    assert numbers(project) == list(range(80))


def test_a_consumer_that_died_on_this_machine_is_not_waited_for(project):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        host = offsets.new_consumer_name().split("/")[0]
    with Stores(project.settings).log.manifest.transaction(write=True) as manifest:
        for name in (f"{host}/{ended.pid}/a", f"elsewhere/{ended.pid}/b"):
            offsets.renew_consumer(manifest.connection, "clicks", name, 3600, 5, None)
    assert (stream_of(project)["consumers"], stream_of(project)["rate"]) == (1, 5)


def test_the_markers_of_transactions_are_no_lag(project, broker, topic):
    producer = broker.new_producer(**{"transactional.id": topic.name})
    producer.init_transactions()
    for row in clicks(range(3)):
        producer.begin_transaction()
        producer.produce(topic.name, json.dumps(row).encode(), partition=0)
        producer.commit_transaction()
    producer.close()
    read(project)
    assert (numbers(project), stream_of(project)["lag"], read(project).messages) == ([0, 1, 2], 0, 0)


def test_gaps_are_passed(project, topic, monkeypatch):
    """The mock compacts nothing, so messages are dropped on their way: the second, and the last two."""
    add = Fetched.add

    def compacted(self, events):
        add(self, [event for event in events if event.error() or event.offset() not in (1, 3, 4)])

    topic.send(*clicks(range(5)))
    monkeypatch.setattr(Fetched, "add", compacted)
    assert (read(project).messages, stream_of(project)["lag"]) == (2, 0)
    topic.send(*clicks([5]))
    read(project)
    assert numbers(project) == [0, 2, 5]


def test_a_partition_that_is_added_is_read_in_full(project, topic, monkeypatch):
    describe = TopicReader.describe
    monkeypatch.setattr(TopicReader, "describe", lambda self: (describe(self)[0], 3))
    topic.send(*clicks(range(8)), partition=None)
    with consuming(project):
        wait_until(lambda: stream_of(project)["messages"] == 6)
        monkeypatch.setattr(TopicReader, "describe", describe)
        wait_until(lambda: stream_of(project)["messages"] == 8)
    assert numbers(project) == list(range(8))


def push_out(topic, first):
    """Sends more than the mock keeps."""
    for row in clicks(range(first, first + 8), padding="x" * 900_000):
        topic.send(row)


def test_deleted_messages_are_an_error_until_they_are_skipped(project, topic, fulmen):
    root = ("--project", project.settings.root)
    topic.send(*clicks([0]))
    read(project)
    push_out(topic, 1)
    topic.send(*clicks([100]), partition=1)
    status, _, error = fulmen(*root, "consume", "--until-idle")
    assert (status, numbers(project)) == (1, [0])
    assert "clicks has missed 3 messages" in error
    assert "missed 3 messages" in fulmen(*root, "status")[1]
    assert ["missed 3 messages" in problem for problem in project.doctor().problems] == [True]
    assert fulmen(*root, "stream", "resume", "clicks")[1] == "Moved 1 partition, and skipped 3 messages.\n"
    assert project.doctor().ok
    assert project.resume_stream("clicks", from_end=True).offsets == {}
    read(project)
    assert numbers(project) == [0, 4, 5, 6, 7, 8, 100]


def test_a_new_stream_has_missed_nothing_and_may_start_at_the_end(bare, topic):
    push_out(topic, 0)
    project = with_streams(bare, clicks=topic)
    assert project.resume_stream("clicks", from_end=True).skipped == 5
    topic.send(*clicks([8]))
    read(project)
    assert numbers(project) == [8]


def test_a_url_that_names_another_topic_or_cluster_is_refused_until_resumed(project, broker, topic):
    topic.send(*clicks([0]))
    read(project)
    with Broker() as other_cluster:
        for number, other in enumerate([other_cluster.topic(topic.name), broker.topic()], start=1):
            other.send(*clicks([number * 10, number * 10 + 1]))
            project = with_streams(project, clicks=other)
            with pytest.raises(fm.InputError, match="its url now names"):
                read(project)
            project.resume_stream("clicks")
            read(project)
    assert numbers(project) == [0, 10, 11, 20, 21]


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_topic_that_was_made_anew_is_refused_until_resumed(project, broker, topic, length):
    """The mock deletes no topic, so the offsets are given the name of the new one."""
    topic.send(*clicks([0, 1]))
    read(project)
    anew = broker.topic()
    anew.send(*clicks(range(10, 10 + length)))
    with Stores(project.settings).log.manifest.transaction(write=True) as manifest:
        name = offsets.read_offsets(manifest.connection, "clicks")[0].topic.replace(topic.name, anew.name)
        manifest.connection.execute(stream_offsets.update().values(topic=name))
    project = with_streams(project, clicks=anew)
    with pytest.raises(fm.InputError, match="no longer has the messages that clicks was fed, in partition 0"):
        read(project)
    assert project.resume_stream("clicks").offsets == {0: 0}
    read(project)
    assert numbers(project) == [0, 1, *range(10, 10 + length)]


def test_a_broker_that_is_down_is_waited_for(project, broker, topic, monkeypatch):
    monkeypatch.setattr("fulmen.platform.streams.kafka.ANSWER_SECONDS", 0.5)
    topic.send(*clicks([0]))
    with consuming(project):
        wait_until(lambda: stream_of(project)["messages"] == 1)
        with broker.frozen():
            wait_until(lambda: "Waiting for" in (stream_of(project)["error"] or ""))
        topic.send(*clicks([1]))
        wait_until(lambda: stream_of(project)["messages"] == 2 and not stream_of(project)["error"])
    assert (numbers(project), stream_of(project)["rejected"]) == ([0, 1], 0)


def test_a_topic_that_does_not_exist_ends_only_its_own_stream(bare, topic):
    missing = type(topic).__new__(type(topic))
    missing.url = topic.url + "-misspelt"
    project = with_streams(bare, clicks=topic, plans=missing)
    topic.send(*clicks([0]))
    with pytest.raises(fm.NotFoundError, match=r"has no topic .*-misspelt"):
        project.consume(until_idle=True)
    assert numbers(project) == [0]
    with pytest.raises(fm.NotFoundError, match=r'no stream for "click"\. Did you mean "clicks"'):
        project.consume("click")
    with pytest.raises(fm.InputError, match="No source has a stream"):
        bare.consume()


def test_a_release_that_adds_a_column_is_followed(project, topic):
    (project.settings.root / "features").mkdir()
    with consuming(project):
        topic.send(*clicks([0], price=1.5))
        wait_until(lambda: stream_of(project)["messages"] == 1)
        definitions = DEFINITIONS.replace('"page": str', '"page": str, "price": float')
        definitions += 'fm.feature(lambda: clicks.lookup(user=user).sum("price"), name="spent")'
        (project.settings.root / "features" / "all.py").write_text(definitions)
        assert not project.release().rejected
        topic.send(*clicks([1], price=2.5))
        wait_until(lambda: stream_of(project)["messages"] == 2)
    assert logged(project, "clicks", "n", "price") == [(0, None), (1, 2.5)]


def test_an_undone_batch_is_not_read_again(project, topic):
    topic.send(*clicks([0]))
    read(project)
    project.undo("clicks", project.batches("clicks")[0]["batch"])
    topic.send(*clicks([1]))
    assert (read(project).messages, numbers(project)) == (1, [1])


def test_a_dropped_source_leaves_nothing_of_its_stream(bare, topic):
    project = with_streams(bare, plans=topic)
    topic.send({"user": 1}, b"{")
    project.consume(until_idle=True)
    project.retire("plan")
    project.drop("plans")
    assert [stream_of(project)[name] for name in ("partitions", "messages", "set_aside")] == [0, 0, 0]
    assert ["not registered" in note for note in project.doctor().notes] == [True]


def test_the_shared_stores(make_project, topic, postgres_url, redis_url, s3_url, tmp_path):
    """The source is registered on first use, too."""
    settings = f'registry_url = "{postgres_url}"\nonline_url = "{redis_url}"\nlog_url = "{s3_url}"'
    project = with_streams(make_project(DEFINITIONS), settings, clicks=topic)
    topic.send(*clicks(range(8)), {"user": 3, "n": "x", "a\0\ud800": "\0"}, {"us\0er": 1}, b"\xff\0", partition=None)
    assert (read(project).rejected, read(project).messages) == (3, 0)
    assert project.write_rejects("clicks", tmp_path / "bad.jsonl") == 3
    (tmp_path / "bad.jsonl").write_text((tmp_path / "bad.jsonl").read_text().replace('"n": "x"', '"n": 8'))
    assert project.load_rejects("clicks", tmp_path / "bad.jsonl", discard=True).discarded == 2
    assert (numbers(project), stream_of(project)["set_aside"]) == (list(range(9)), 0)
    assert project.doctor().ok
