"""What goes wrong with Redis: lost data, outages, and writers that die or stall. None may give a wrong value."""

import itertools
import json
import multiprocessing
import re
import shutil
import subprocess
import threading
import time
import tracemalloc
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from redis import exceptions as redis_errors

import fulmen as fm
from fulmen.operators.types import DType
from fulmen.platform.background import sync_while_alive
from fulmen.platform.eventlog.deletion import ERASE, remove_selected
from fulmen.platform.online import redis_layout, redis_writer
from fulmen.platform.online.check import check
from fulmen.platform.online.index import TAIL_ROWS
from fulmen.platform.online.redis_client import ACL_RULES, StoreConnection, read_address
from fulmen.platform.online.store import reading_until
from fulmen.platform.online.sync import lag_seconds
from tests.platform.registry.test_registry import release
from tests.support.backends import HOST, PASSWORD, Redis, RedisCluster, Sentinel, free_port, installed
from tests.support.harness import config_of
from tests.support.queues import in_background, wait_until
from tests.support.remote import USERS, Deployment, batch, history, stored_bytes
from tests.support.storage import EVENTS, events, fetch

pytestmark = pytest.mark.usefixtures("short_linger")


@pytest.fixture(params=["redis_server", "redis_cluster_server"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def redis(server, tmp_path):
    return Deployment(tmp_path, online_url=server.new_url())


@pytest.fixture
def single(redis_url, tmp_path):
    return Deployment(tmp_path, online_url=redis_url)


@pytest.fixture
def cluster(redis_cluster_url, tmp_path):
    return Deployment(tmp_path, online_url=redis_cluster_url)


def large_batch(number):
    """So many rows that each key has a hash of its own."""
    return pa.concat_tables([batch(number)] * (TAIL_ROWS + 1))


class Killed(BaseException):
    pass


def before_each_round_trip(deployment, hook):
    """Calls `hook(calls, send)` before each of a writer's round trips."""
    send = deployment.store.client.run

    def run(calls):
        hook(calls, send)
        return send(calls)

    deployment.store.client.run = run


def dies_in_round_trip(deployment, number):
    """Catches up as a process that is killed when half of that round trip has arrived. False if it got through."""
    writer, trips = deployment.another_process(lease_seconds=0.01), itertools.count()

    def die(calls, send):
        trip = -1 if calls[0].script is redis_layout.LOCK else next(trips)
        if trip == number:
            send(calls[::2])
            raise Killed

    before_each_round_trip(writer, die)
    try:
        writer.catch_up()
    except Killed:
        return True
    return False


@contextmanager
def configured(node, **values):
    before = {name: node.client.config_get(name)[name] for name in values}
    for name, value in values.items():
        node.client.config_set(name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            node.client.config_set(name, value)


def restart(server, node):
    node.restart()
    (node.folder / "dump.rdb").unlink(missing_ok=True)
    if server is not node:
        server.wait_until_whole()


def test_a_writer_killed_at_any_point_neither_shows_half_a_batch_nor_doubles_a_row(redis):
    # So that the next row of each key replaces a chunk.
    redis.ingest(large_batch(100))
    before = redis.batches()
    for number in itertools.count():
        redis.append(batch(number))
        was_killed, after = dies_in_round_trip(redis, number), sorted([*before, number])
        assert redis.batches() in (before, after)
        redis.catch_up()
        assert redis.batches() == after
        before = after
        if not was_killed:
            break
    assert number > 5
    assert check(redis.store, redis.log, EVENTS) == []


def test_an_erasure_killed_at_any_point_stays_ready_and_ends_with_nothing_left(redis_cluster_server, cluster):
    cluster = cluster.another_process(online_timeout=0.001)
    reader = cluster.another_process(online_timeout=60)
    cluster.ingest(batch(1))
    for number in itertools.count(2):
        cluster.ingest(history([1], "forgotten"))
        row = np.array([cluster.log.position()])
        select = lambda file, row=row: row[row == file.last_sequence]  # noqa: E731
        remove_selected(cluster.log.manifest, cluster.log.folder, cluster.log.contents("events"), select, ERASE)
        was_killed = dies_in_round_trip(cluster, number)
        assert reader.batches() == [1]
        cluster.catch_up()
        cluster.store.scrub()
        assert b"forgotten" not in stored_bytes(redis_cluster_server, cluster.settings.online_url)
        if not was_killed:
            break
    assert number > 4


def test_a_writer_that_stalls_and_loses_its_lock_harms_nothing(redis):
    redis.ingest(batch(1))
    slow, stalled, awake = redis.another_process(lease_seconds=0.05), threading.Event(), threading.Event()

    def stall(calls, _):
        if calls[0].script is redis_layout.WRITE:
            stalled.set()
        if stalled.is_set():
            awake.wait()

    before_each_round_trip(slow, stall)
    done = in_background(slow.ingest, batch(2))
    wait_until(stalled.is_set)
    redis.ingest(batch(3))
    awake.set()
    done.result()
    assert redis.batches() == [1, 2, 3]


def test_an_emptied_node_is_not_ready_until_the_end_of_its_rebuild(server, redis):
    redis.ingest(batch(1))
    server.nodes[-1].client.flushall()
    assert "does not hold events" in redis.served(*USERS)

    writer, seen = redis.another_process(), []

    def watch(calls, _):
        seen.append(redis.batches())
        if calls[0].script is redis_layout.PUT_STATE and seen.count("emptied again") == 0:
            server.nodes[-1].client.flushall()
            seen.append("emptied again")

    before_each_round_trip(writer, watch)
    writer.ingest(batch(2))
    assert [state for state, _ in itertools.groupby(seen)] == [None, "emptied again", None, [1, 2]]


def test_a_node_restored_from_an_older_snapshot_is_not_ready_until_it_has_caught_up(server, redis):
    redis.ingest(batch(1))
    space, node = redis.store.state("events").space, server.nodes[-1]
    node.client.save()
    redis.ingest(batch(2))
    restart(server, node)
    assert node.client.dbsize() > 0
    assert redis.batches() is redis.another_process().batches() is None

    writer, seen = redis.another_process(), []
    before_each_round_trip(writer, lambda *_: seen.append([redis.served(user) for user in USERS[:8]]))
    writer.catch_up()
    assert all(served == [[1, 2]] or "does not hold" in served for trip in seen for served in trip)
    assert (redis.batches(), redis.store.state("events").space) == ([1, 2], space)


def test_a_snapshot_does_not_bring_a_writers_claim_back(redis_server, single):
    single.ingest(batch(1))
    writer, steps = single.another_process(lease_seconds=0.05), []

    def lose_the_rows(calls, _):
        if calls[0].script is redis_layout.WRITE and not steps:
            steps.append(redis_server.client.save())
        elif calls[0].script is redis_layout.PUT_STATE and len(steps) == 1:
            steps.append(restart(redis_server, redis_server))

    before_each_round_trip(writer, lose_the_rows)
    writer.ingest(batch(2))
    assert (len(steps), single.batches()) == (2, [1, 2])


def test_an_evicting_policy_is_refused_and_evicted_keys_are_not_zeros(redis_server, single):
    redis_server.client.flushall()
    users = [str(number) for number in range(2000)]
    single.ingest(events(users, [1] * len(users), [1] * len(users)))
    redis_server.client.config_set("maxmemory-policy", "allkeys-lru")
    with configured(redis_server, maxmemory=redis_server.client.info("memory")["used_memory"] - 100_000):
        wait_until(lambda: redis_server.client.info("stats")["evicted_keys"])
        assert isinstance(single.served(*users), str)
    with pytest.raises(fm.StorageError, match=r"allkeys-lru.*noeviction"):
        single.catch_up()
    # The restart that sets the policy right also forgets the evictions.
    redis_server.client.save()
    restart(redis_server, redis_server)
    single.catch_up()
    assert single.served(*users) == [[1]] * len(users)


@pytest.mark.parametrize("forgetting", ["statistics", "restart"])
@pytest.mark.parametrize("first", ["read", "write"])
def test_evicted_keys_are_not_zeros_once_the_server_has_forgotten_evicting(redis_server, single, forgetting, first):
    redis_server.client.flushall()
    redis_server.client.config_resetstat()
    users, count = [f"user {number}" for number in range(200)], TAIL_ROWS + 1
    rows = pa.concat_tables([events(users, [1] * len(users), [1] * len(users))] * count)
    single.ingest(rows)
    # Under this policy the marker and the list of keys stay, as they would by being used all the time.
    for key in redis_server.client.keys("*user*"):
        redis_server.client.expire(key, 3600)
    limit = redis_server.client.info("memory")["used_memory"] - 50_000
    with configured(redis_server, **{"maxmemory-policy": "volatile-lru", "maxmemory": limit}):
        wait_until(lambda: redis_server.client.info("stats")["evicted_keys"])
    if forgetting == "statistics":
        redis_server.client.config_resetstat()
    else:
        redis_server.client.save()
        restart(redis_server, redis_server)
    single.catch_up()

    if first == "read":
        assert "has lost keys" in single.served(*users)
        assert single.store.state("events") is None
    single.ingest(rows)
    assert single.served(*users, "nobody") == [[1, 1] * count] * len(users) + [[]]


def test_a_key_that_is_lost_with_the_list_of_keys_is_noticed(server, redis):
    redis.ingest(batch(1))
    client, prefix = server.nodes[-1].client, redis.store.client.address.prefix
    for key in client.keys(f"{prefix}:*:keys:") + client.keys(f"{prefix}:*user*"):
        client.delete(key)
    assert "has lost keys" in redis.served(*USERS)
    redis.catch_up()
    assert redis.batches() == [1]


def test_a_key_moves_between_the_list_and_a_hash_of_its_own_as_it_grows_and_shrinks(redis_server, single):
    def own_hashes():
        return len(redis_server.client.keys(f"{single.store.client.address.prefix}:*user*"))

    single.ingest(batch(1))
    assert (own_hashes(), single.batches()) == (0, [1])
    first = single.log.position() + 1
    single.ingest(history(range(TAIL_ROWS - 1), USERS[0]))
    assert (own_hashes(), len(single.served(USERS[0])[0])) == (1, TAIL_ROWS)
    rows = np.arange(first, single.log.position() + 1)
    select = lambda file: rows[rows <= file.last_sequence]  # noqa: E731
    remove_selected(single.log.manifest, single.log.folder, single.log.contents("events"), select, ERASE)
    single.catch_up()
    assert (own_hashes(), single.batches()) == (0, [1])


def test_a_source_that_gains_a_column_while_its_shards_disagree_is_rebuilt(redis_cluster_server, cluster):
    cluster.ingest(batch(1))
    space, node = cluster.store.state("events").space, redis_cluster_server.nodes[-1]
    node.client.save()
    restart(redis_cluster_server, node)
    wider = replace(EVENTS, columns=EVENTS.columns | {"price": DType.FLOAT})
    cluster.ingest(batch(2).append_column("price", pa.array([2.5] * len(USERS))), wider)
    assert (cluster.batches(), cluster.store.state("events").space != space) == ([1, 2], True)
    assert check(cluster.store, cluster.log, wider) == []


def test_rows_in_format_1_are_not_ready_until_they_are_rebuilt_and_then_deleted(server, redis):
    redis.ingest(batch(1))
    state, keyspace = redis.store.state("events"), redis.store.keyspace("events")
    old_state = {"space": "ab" * 8, "applied": vars(state.applied), "begun": vars(state.begun), "keys": state.keys}
    # One entry, and a tail with one row and the 7 words that described its sequence number.
    old_head = np.array([1, 1, 1, 1, 0, 1, 12, 1, 1, 1, 1, 7, 0, 1, 12, 0, 0, 0]).tobytes()
    (key,) = fetch(USERS[0]).keys
    for client in (node.client for node in server.nodes):
        for listing in client.keys(keyspace.any_marker + b":*:keys:"):
            marker = listing[: len(keyspace.any_marker)]
            client.delete(listing)
            client.hdel(marker, "listed")
            client.hset(marker, mapping={"format": 1, "state": json.dumps(old_state), "space": old_state["space"]})
            client.hset(b":".join([marker, b"ab" * 8, redis_layout.name_hash("user"), key]), "head", old_head)

    assert "in the format of an earlier Fulmen" in redis.served(USERS[0], "nobody")
    writer, seen = redis.another_process(), []
    before_each_round_trip(writer, lambda *_: seen.append(redis.batches()))
    writer.ingest(batch(2))
    assert [batches for batches, _ in itertools.groupby(seen)] == [None, [1, 2]]
    assert old_head not in stored_bytes(server, redis.settings.online_url)


def test_every_key_is_listed_once_without_keeping_them_in_memory(single, monkeypatch):
    users = [f"{number:0200}" for number in range(10_000)]
    single.ingest(events(users, [1] * len(users), [1] * len(users)))
    # A scan repeats keys when the server resizes its table.
    scan = redis_writer.RedisRecords._scan
    monkeypatch.setattr(redis_writer.RedisRecords, "_scan", lambda self: itertools.chain(scan(self), scan(self)))
    monkeypatch.setattr(redis_writer, "_KEYS_IN_A_SCAN", 100)
    with single.store.writing("events") as writer:
        records = writer.records(writer.state().space, EVENTS.indexes[0])
        tracemalloc.start()
        try:
            count, peak = sum(map(len, records.keys())), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (count, peak < 200 * len(users) / 4) == (len(users), True)


def test_a_full_server_goes_on_serving_shows_its_lag_and_catches_up_alone(redis_server, single, monkeypatch):
    monkeypatch.setattr("fulmen.platform.background.SYNC_SECONDS", 0.02)
    with single.stores.registry.write() as registry:
        registry.add_sources([EVENTS])
    single.ingest(batch(1))
    assert lag_seconds(single.store, single.log, "events") == 0
    started = time.time()
    with configured(redis_server, maxmemory=1):
        with pytest.raises(fm.StorageError, match="raise its maxmemory"):
            single.ingest(batch(2))
        owner = threading.Event()
        sync_while_alive(owner, single.stores)
        assert single.batches() == [1]
        assert 0 < lag_seconds(single.store, single.log, "events") <= time.time() - started
    wait_until(lambda: single.batches() == [1, 2])
    assert lag_seconds(single.store, single.log, "events") == 0


def test_a_slot_that_moves_is_not_ready_and_then_found_at_its_new_node(redis_cluster_server, cluster):
    cluster.ingest(large_batch(1))
    clients = {node.client: node for node in redis_cluster_server.nodes}
    old, new = list(clients)[:2]
    key = next(key for key in old.keys(cluster.store.client.address.prefix + ":*") if b"user" in key)
    slot = old.cluster("KEYSLOT", key)
    names = {client: client.execute_command("CLUSTER", "MYID") for client in (old, new)}
    new.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", names[old])
    old.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", names[new])
    old.migrate(HOST, clients[new].port, [key], 0, 60_000, auth=PASSWORD)
    during = cluster.served(*USERS)
    rest = old.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 10**6)
    old.migrate(HOST, clients[new].port, rest, 0, 60_000, auth=PASSWORD)
    for client in (new, old, list(clients)[2]):
        client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", names[new])
    assert "a slot is moving" in during
    cluster.ingest(batch(2))
    assert cluster.batches() == [1] * (TAIL_ROWS + 1) + [2]


def test_a_replica_that_takes_over_is_found_and_given_what_it_missed(tmp_path):
    servers, spare = installed(RedisCluster), installed(RedisCluster).nodes[0]
    with servers, spare:
        first = servers.nodes[0]
        for node in (first, spare):
            node.client.config_set("repl-diskless-sync-delay", 0)
        spare.client.execute_command("CLUSTER", "MEET", HOST, first.port, first.options[-1])
        name = first.client.execute_command("CLUSTER", "MYID")
        wait_until(lambda: all(node.client.cluster("INFO")["cluster_known_nodes"] == "4" for node in servers.nodes))
        # Until the spare has heard of every primary, it would refuse all commands after its takeover.
        wait_until(lambda: spare.client.cluster("INFO")["cluster_slots_assigned"] == "16384")
        spare.client.execute_command("CLUSTER", "REPLICATE", name)
        cluster = Deployment(tmp_path, online_url=servers.new_url())
        cluster.ingest(batch(1))
        wait_until(lambda: spare.client.info("replication").get("master_link_status") == "up")
        spare.client.config_set("masterauth", "so that it falls behind")
        first.client.client_kill_filter(_type="slave")
        cluster.ingest(batch(2))

        first.stop()
        spare.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
        wait_until(lambda: "does not hold" in cluster.served(*USERS))
        cluster.catch_up()
        assert cluster.batches() == [1, 2]


@pytest.mark.parametrize("failure", ["stopped", "paused", "demoted"])
@pytest.mark.slow
def test_sentinel_leads_to_the_replica_that_takes_over_and_it_is_given_what_it_missed(tmp_path, failure):
    with ExitStack() as servers:
        primary = servers.enter_context(installed(lambda: Redis("--repl-diskless-sync-delay", "0")))
        replica = servers.enter_context(Redis("--replicaof", HOST, str(primary.port)))
        wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
        sentinel = servers.enter_context(Sentinel(primary.port))
        # The first Sentinel of the URL is down.
        url = sentinel.new_url().replace("@", f"@{HOST}:{free_port()},").replace("/main", "/main/3")
        deployment = Deployment(tmp_path, online_url=url)
        deployment.ingest(batch(1))
        reader = deployment.another_process(online_timeout=0.3)
        wait_until(lambda: reader.batches() == [1])
        wait_until(lambda: replica.client.info("keyspace").get("db3") == primary.client.info("keyspace")["db3"])
        wait_until(lambda: [found["master-link-status"] for found in sentinel.client.sentinel_slaves("main")] == ["ok"])
        replica.client.config_set("masterauth", "so that it falls behind")
        primary.client.client_kill_filter(_type="slave")
        deployment.ingest(batch(2))

        if failure == "demoted":
            sentinel.client.execute_command("SENTINEL", "FAILOVER", "main")
        else:
            primary.stop() if failure == "stopped" else primary.pause()
            sentinel.client.execute_command("SENTINEL", "SET", "main", "down-after-milliseconds", 1500)
        wait_until(lambda: sentinel.client.sentinel_master("main")["port"] == replica.port)
        if failure == "demoted":
            # Sentinel would do the same after some seconds.
            primary.client.replicaof(HOST, replica.port)
            primary.client.client_kill_filter(_type="normal", skipme=True)
        wait_until(lambda: "does not hold" in reader.served(*USERS))
        writer = deployment.another_process() if failure == "paused" else deployment
        writer.ingest(batch(3))
        wait_until(reader.batches)
        assert writer.batches() == [1, 2, 3]
        wait_until(lambda: reader.batches() == [1, 2, 3])


def test_sentinels_may_have_their_own_password_or_none_and_their_errors_are_explained(redis_server, tmp_path):
    def catch_up(url):
        Deployment(tmp_path, online_url=url).catch_up()

    with Sentinel(redis_server.port) as sentinel:
        url = sentinel.new_url()
        sentinel.client.execute_command("ACL", "SETUSER", "default", "resetpass", ">another-secret")
        catch_up(f"{url}&sentinel_password=another-secret")
        with pytest.raises(fm.StorageError, match=f"{sentinel.port}.*invalid username-password") as raised:
            catch_up(f"{url}&sentinel_password=wrong-secret")
        assert not re.search(f"{PASSWORD}|wrong-secret", str(raised.value))
        sentinel.client.execute_command("ACL", "SETUSER", "default", "nopass")
        catch_up(url)
        with pytest.raises(fm.StorageError, match="No master found for 'other'"):
            catch_up(url.replace("/main", "/other"))
        with pytest.raises(fm.StorageError, match="it is a Sentinel"):
            catch_up(url.replace("+sentinel", "").replace("/main", ""))


def test_a_request_sends_nothing_but_its_script(redis_server, single):
    single.ingest(batch(1))
    assert single.batches() == [1]
    with redis_server.client.monitor() as monitor:
        assert single.batches() == [1]
        redis_server.client.echo("end")
        commands = itertools.takewhile(lambda seen: seen["command"] != "ECHO end", monitor.listen())
        names = {seen["command"].split()[0] for seen in commands}
    assert ("EVALSHA" in names, "INFO" in names) == (True, False)


def test_a_key_that_is_evicted_during_a_rebuild_is_not_a_zero(redis_server, single):
    redis_server.client.flushall()
    users = [str(number) for number in range(2000)]
    single.append(events(users, [1] * len(users), [1] * len(users)))
    writer, evictions = single.another_process(), []

    def evict(calls, _):
        if calls[0].script is redis_layout.PUT_STATE and not evictions:
            client = redis_server.client
            for key in client.keys("*:keys:"):
                client.expire(key, 3600)
            before = client.info("stats")["evicted_keys"]
            with configured(redis_server, **{"maxmemory-policy": "volatile-lru", "maxmemory": 1}):
                wait_until(lambda: not client.keys("*:keys:"))
            evictions.append(client.info("stats")["evicted_keys"] - before)

    before_each_round_trip(writer, evict)
    writer.catch_up()
    assert (evictions[0] > 0, single.served(*users)) == (True, [[1]] * len(users))


def test_keys_spread_over_a_cluster_and_a_depth_takes_one_round_trip(redis_cluster_server, cluster, monkeypatch):
    users = [str(number) for number in range(900)]
    cluster.ingest(pa.concat_tables([events(users, [1] * 900, [1] * 900), history(range(5000))]))
    for client in (node.client for node in redis_cluster_server.nodes):
        assert 250 < sum(map(client.hlen, client.keys(cluster.store.client.address.prefix + ":*:keys:"))) < 400

    steps = []
    for name in ("send", "receive"):
        method = getattr(StoreConnection, name)
        monkeypatch.setattr(
            StoreConnection, name, lambda *call, name=name, method=method: steps.append(name) or method(*call)
        )
    with cluster.store.snapshot() as reader:
        answers = reader.read([fetch(*users), fetch("a")])
    assert [len(answer.chunks.addresses) for answer in answers] == [900, 5]
    assert steps == ["send"] * 3 + ["receive"] * 3


def test_a_server_that_hangs_costs_one_time_out_and_then_none(server, redis, monkeypatch):
    for name in ("_DOWN_SECONDS", "_PROBE_IDLE_SECONDS"):
        monkeypatch.setattr(f"fulmen.platform.online.redis_client.{name}", 600)
    redis.ingest(batch(1))
    hasty = redis.another_process(online_timeout=0.3)
    wait_until(hasty.batches)
    with server.nodes[0].paused():
        with hasty.store.snapshot() as reader:
            first, second = (reader.read([fetch(*USERS)])[0].cause for _ in range(2))
        assert ("no answer in time" in first, "no time left" in second) == (True, True)
        wait_until(lambda: any(node.breaker.failure() for node in hasty.store.client.primaries()))
        # With this time-out, a request that waited for the node would outlast the test.
        hasty.store.client.read_timeout = 3600
        assert hasty.batches() is None
        if len(server.nodes) > 1:
            wait_until(lambda: any(hasty.served(user) == [[1]] for user in USERS))
        with reading_until(time.monotonic() + 0.01):
            assert isinstance(redis.served(*USERS), str)
    wait_until(hasty.batches)
    wait_until(redis.batches)


def test_a_new_process_reads_from_the_nodes_of_a_cluster_that_are_up(redis_cluster_server, cluster):
    cluster.ingest(batch(1))
    first, second, _ = redis_cluster_server.nodes
    url = cluster.settings.online_url.replace("?", f",{HOST}:{second.port}?")
    with first.paused():
        reader = cluster.another_process(online_url=url, online_timeout=0.3)
        wait_until(lambda: any(reader.served(user) == [[1]] for user in USERS))
        assert reader.batches() is None
    wait_until(reader.batches)


def test_a_heavy_read_takes_short_turns_and_gives_the_same_rows(server, redis, monkeypatch):
    users = [str(number) for number in range(300)]
    redis.ingest(pa.concat_tables([events(users * 150, range(45_000), range(45_000)), history(range(20_000))]))
    whole, budget, sizes = redis.served("a", *users, "nobody"), 4000, []
    for name in ("_READ_TRIP_BYTES", "_MIN_READ_CALL_BYTES"):
        monkeypatch.setattr(f"fulmen.platform.online.redis.{name}", budget)
    try_run = redis.store.client.try_run

    def size(value):
        return sum(map(size, value)) if isinstance(value, list) else len(value or b"")

    def measured(calls, seconds):
        replies = try_run(calls, seconds)
        sizes.extend(size(reply.value) for reply in replies)
        return replies

    redis.store.client.try_run = measured
    assert redis.served("a", *users, "nobody") == whole
    assert (whole[0], whole[1][:2], whole[-1]) == (list(range(20_000)), [0, 300], [])
    # No chunk is divided, and a full one here has about 10 kB.
    assert (sum(sizes) > 600_000, max(sizes) < budget + 12_000) == (True, True)


def test_a_request_that_times_out_does_not_fail_the_next(single, monkeypatch):
    single.ingest(batch(1))
    (node,) = single.store.client.primaries()

    def too_late(connection, *_):
        connection.disconnect()
        raise redis_errors.TimeoutError

    # As if the probe had not got through yet.
    with node.breaker._probing:
        with monkeypatch.context() as patch:
            patch.setattr(StoreConnection, "receive", too_late)
            assert "no answer in time" in single.served("a")
        assert single.batches() == [1]


def test_probes_add_no_connections(redis_server, single):
    single.catch_up()
    (node,) = single.store.client.primaries()
    for _ in range(5):
        node.breaker.start_probing()
        wait_until(lambda: not node.breaker._probing.locked())
    assert sum(count for count, _ in node.redis.connection_pool.get_connection_count()) == 1


def test_an_engine_starts_without_redis_and_recovers_alone(redis_server, single, monkeypatch):
    monkeypatch.setattr("fulmen.platform.background.SYNC_SECONDS", 0.1)
    single.append(batch(1))
    source = fm.events("events", {"user": str, "value": int}, "ts", ["user"])
    user = fm.request({"user": str}).user
    features = {"count": source.lookup(user=user).count(), "known": user == USERS[0]}
    release(single.stores.registry, **{name: config_of(value, name).to_json() for name, value in features.items()})
    with single.stores.registry.write() as registry:
        registry.add_sources([EVENTS])

    def get():
        return engine.get({"user": USERS[0]})

    with redis_server.stopped():
        engine = single.stores.engine()
        sync_while_alive(engine, single.stores)
        assert (get().to_dict(), list(get().errors)) == ({"count": None, "known": True}, ["count"])
        assert PASSWORD not in get().errors["count"] + repr(single.store) + repr(single.store.client.address)
    for _ in range(2):
        wait_until(lambda: get().to_dict()["count"] is not None)
        assert get().to_dict()["count"] == 1
        redis_server.client.flushall()
    # Ends its background tasks.
    engine = None


def test_dropped_connections_flushed_scripts_and_a_fork_go_unnoticed(redis_server, single):
    single.ingest(batch(1))
    redis_server.client.client_kill_filter(_type="normal", skipme=True)
    assert single.batches() == [1]
    redis_server.client.script_flush()
    assert single.batches() == [1]
    child = multiprocessing.get_context("fork").Process(target=single.ingest, args=[batch(2)])
    child.start()
    while child.is_alive():
        assert single.batches() in ([1], [1, 2])
    assert (child.exitcode, single.batches()) == (0, [1, 2])


def test_projects_share_a_server_by_prefixes_and_are_refused_each_others(redis_server, single, tmp_path):
    single.ingest(batch(1))
    neighbour = Deployment(tmp_path / "neighbour", online_url=redis_server.new_url())
    neighbour.ingest(batch(2))
    neighbour.store.scrub()
    stray = Deployment(tmp_path / "stray", online_url=single.settings.online_url)
    with pytest.raises(fm.StorageError, match="prefix"):
        stray.ingest(batch(3))
    assert "another event log" in stray.served("a")
    assert (single.batches(), neighbour.batches()) == ([1], [2])
    stray.store.rebuild(stray.log, [EVENTS])
    assert (single.batches(), stray.batches()) == (None, [3])


def test_a_newer_format_is_refused_and_left_alone(redis_server, single):
    single.ingest(batch(1))
    redis_server.client.hset(single.store.keyspace("events").markers[0], "format", 99)
    before = stored_bytes(redis_server, single.settings.online_url)
    assert "format 99" in single.served("a")
    with pytest.raises(fm.StorageError, match=r"format 99.*Upgrade"):
        single.store.rebuild(single.log, [replace(EVENTS, keys=())])
    assert sorted(stored_bytes(redis_server, single.settings.online_url).split()) == sorted(before.split())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (PASSWORD, f"not-{PASSWORD}", "invalid username-password"),
        (f":{PASSWORD}@", "", "Authentication required"),
        (PASSWORD, f"a@{PASSWORD}", "%40"),
        ("redis:", "redis+cluster:", "is no cluster"),
        ("redis:", "redis+sentinel:", "/SERVICE"),
        ("redis:", "http:", "redis://"),
        ("?", "/99?", "out of range"),
        ("?", "/x?", "a database is a number"),
        ("?", "x?", "HOST:PORT"),
        ("prefix=", "prefix={", "a prefix is"),
        ("prefix=", "timeout=", "options can only be prefix"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(redis_url, tmp_path, old, new, cause):
    with pytest.raises(fm.FulmenError, match=cause) as raised:
        Deployment(tmp_path, online_url=redis_url.replace(old, new)).catch_up()
    assert PASSWORD not in str(raised.value)


def test_a_url_names_users_seeds_and_tls():
    address = read_address("rediss+cluster://ada:a%40b@127.0.0.1:7000,[::1]?ssl_ca_certs=/ca.pem")
    assert (address.user, address.password, address.prefix) == ("ada", "a@b", "fulmen")
    assert (address.endpoints, address.tls) == ((("127.0.0.1", 7000), ("::1", 6379)), {"ssl_ca_certs": "/ca.pem"})
    assert "a+b" in str(vars(read_address("redis+sentinel://a/main?sentinel_password=a+b")))
    with pytest.raises(fm.InputError, match="its options can only be") as refusal:
        read_address("redis+sentinel://a/main?sentinel_password=ab&cdSECRET")
    assert "SECRET" not in str(refusal.value)
    address = read_address("redis+sentinel://a,b:7/main/2")
    assert (address.endpoints, address.service, address.database) == ((("a", 26379), ("b", 7)), "main", 2)


def certified(folder, name):
    """A certificate for the name, and the options of a server that shows it."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test", "-addext"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *request, f"subjectAltName={name}", *files], check=True, capture_output=True)
    options = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate]
    return certificate, [*options, "--tls-auth-clients", "no"]


def test_tls_checks_the_certificate(tmp_path):
    (certificate, options), port = certified(tmp_path, f"IP:{HOST}"), free_port()
    with installed(lambda: Redis(*options, "--tls-port", str(port))):
        url = f"rediss://:{PASSWORD}@{HOST}:{port}"
        trusting = Deployment(tmp_path, online_url=f"{url}?ssl_ca_certs={certificate}")
        trusting.ingest(batch(1))
        assert trusting.batches() == [1]
        assert "certificate verify failed" in trusting.another_process(online_url=url).served("a")
        assert "No such file" in trusting.another_process(online_url=f"{url}?ssl_ca_certs=/absent").served("a")


def test_tls_reaches_the_sentinel_and_the_primary_that_it_names(tmp_path):
    certificate, options = certified(tmp_path, "DNS:localhost")
    primary_port, sentinel_port = free_port(), free_port()
    with (
        installed(lambda: Redis(*options, "--tls-port", str(primary_port))),
        Sentinel(primary_port, *options, "--tls-port", str(sentinel_port), "--tls-replication", "yes"),
    ):
        url = f"rediss+sentinel://:{PASSWORD}@localhost:{sentinel_port}/main"
        trusting = Deployment(tmp_path, online_url=f"{url}?ssl_ca_certs={certificate}")
        trusting.ingest(batch(1))
        assert trusting.batches() == [1]
        assert "certificate verify failed" in trusting.another_process(online_url=url).served("a")


def test_a_cluster_with_tls_may_have_its_certificate_for_the_host_name(tmp_path):
    certificate, options = certified(tmp_path, "DNS:localhost")
    with installed(
        lambda: RedisCluster(lambda: ["--tls-port", str(free_port()), "--tls-cluster", "yes", *options])
    ) as (servers):
        url = f"rediss+cluster://:{PASSWORD}@localhost:{servers.nodes[0].options[1]}?ssl_ca_certs={certificate}"
        named = Deployment(tmp_path, online_url=url)
        named.ingest(batch(1))
        assert (named.batches(), len(named.store.client.primaries())) == ([1], 3)
        assert "mismatch" in named.another_process(online_url=url.replace("localhost", HOST)).served("a")


def test_a_user_needs_the_documented_rights_and_is_told_of_them(server, tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "backends.md").read_text()
    (rules,) = re.findall(r"^ACL SETUSER fulmen on >PASSWORD ~fulmen:\* (.+)$", manual, re.MULTILINE)
    assert rules == ACL_RULES
    url = server.new_url().replace("://:", "://limited:")

    def allow(rules):
        for node in server.nodes:
            login = f">{PASSWORD}", f"~{url.rpartition('=')[2]}:*"
            node.client.execute_command("ACL", "SETUSER", "limited", "reset", "on", *login, *rules.split())

    for too_few in ("+@scripting +info +scan", "+@read +@write +info", "+@read +@write +@scripting"):
        allow(too_few)
        with pytest.raises(fm.StorageError, match=re.escape(rules)):
            Deployment(tmp_path, online_url=url).catch_up()
    allow(rules)
    limited = Deployment(tmp_path, online_url=url)
    for number in (1, 2):
        limited.ingest(pa.concat_tables([batch(number), history(range(TAIL_ROWS + 1))]))
    limited.store.rebuild(limited.log, [EVENTS])
    limited.store.scrub()
    assert (limited.batches(), len(limited.served("a")[0])) == ([1, 2], 2 * (TAIL_ROWS + 1))
    assert check(limited.store, limited.log, EVENTS) == []


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("fulmen.platform.settings.find_spec", lambda name: None)
    with pytest.raises(fm.StorageError, match=r"registry_url needs the package psycopg.*fulmen\[postgres\]"):
        Deployment(tmp_path, registry_url=f"postgresql://{HOST}/never")
    with pytest.raises(fm.StorageError, match=r"online_url needs the package redis.*fulmen\[redis\]"):
        Deployment(tmp_path, online_url=f"redis://{HOST}")
