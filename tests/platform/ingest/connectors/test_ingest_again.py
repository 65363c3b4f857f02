"""A table or a query that is ingested again, through the command and the Python API."""

import pytest

import fulmen as fm
from tests.support.backends import PASSWORD
from tests.support.harness import second
from tests.support.lakehouse import Delta, Iceberg, rows

DEFINITIONS = """
import fulmen as fm

request = fm.request({"user": int})
orders = fm.events("orders", {"id": int, "user": int}, time="ts", keys=["user"])
shops = fm.table("shops", {"id": int, "shop": str}, key="id")
fm.feature(lambda: orders.lookup(user=request.user).sum("id"), name="total")
fm.feature(lambda: shops.lookup(id=request.user).shop, name="shop")
"""


@pytest.fixture
def project(make_project):
    project = make_project(DEFINITIONS)
    assert project.release().rejected == {}
    return project


def served(project, name, user=1):
    return project.engine().get({"user": user}).to_dict()[name]


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_a_table_gives_what_has_changed(project, kind, tmp_path):
    table = kind(tmp_path / "lake/orders")

    def ingest(**options):
        return [project.ingest(source, table.folder, **options).rows for source in ("orders", "shops")]

    table.append(rows(1, 2))
    assert (ingest(), ingest()) == ([2, 2], [0, 0])
    # A file that was loaded is not opened again.
    (first,) = table.folder.rglob("*.parquet")
    content = first.read_bytes()
    first.write_bytes(b"")
    table.append(rows(4, 4, shop="b"))
    assert ingest() == [2, 2]
    first.write_bytes(content)
    table.compact()
    assert ingest() == [0, 0]
    table.append(rows(8))
    table.compact()
    table.expire()
    assert ingest() == [1, 1]
    assert (served(project, "total"), served(project, "shop", 4)) == (19, "b")

    table.delete(2)
    table.move(1, "c")
    with pytest.raises(fm.InputError, match="replace"):
        project.ingest("orders", table.folder)
    project.ingest("orders", table.folder, replace=True)
    project.ingest("shops", table.folder, snapshot=True)
    assert [served(project, "total"), served(project, "shop", 1), served(project, "shop", 2)] == [17, "c", None]
    assert project.doctor().problems == []


def test_a_query_gives_what_has_changed_and_its_password_is_nowhere(project, postgres_server, postgres_url, fulmen):
    root, query = project.settings.root, 'SELECT id, 1 AS "user", ts FROM orders'

    def ingest(*options):
        return fulmen("--project", root, "ingest", "orders", postgres_url, "--query", query, *options)

    with postgres_server.connect(postgres_url) as connection:
        connection.execute("CREATE TABLE orders (id numeric, ts timestamptz)")
        connection.execute("INSERT INTO orders VALUES (1, %s), (2, %s)", [second(1), second(2)])
        runs = [ingest(), ingest("--json")]
        connection.execute("INSERT INTO orders VALUES (4, %s)", [second(0)])
        connection.execute("UPDATE orders SET id = id WHERE id = 1")
        runs.append(ingest())
        assert served(project, "total") == 7
        connection.execute("UPDATE orders SET id = 8 WHERE id = 2")
        runs += [ingest(), ingest("--replace"), fulmen("--project", root, "batches", "orders")]
    assert [status == 0 for status, _, _ in runs] == [True, True, True, False, True, True]
    assert served(project, "total") == 13
    assert query in str(project.batches("orders"))
    assert PASSWORD not in str([runs, project.batches("orders")])
    assert not any(PASSWORD.encode() in path.read_bytes() for path in root.rglob("*") if path.is_file())
