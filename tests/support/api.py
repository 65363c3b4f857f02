"""One small released project, and real servers for copies of it in threads of this process."""

import asyncio
import shutil
import socket
import threading
from contextlib import closing, contextmanager
from functools import cache, partial

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import fulmen as fm
from fulmen.platform.runtime.network import listen, url_of
from fulmen.serve.middleware import HeaderTimeoutProtocol
from fulmen.serve.replica import Replica
from tests.support.servers import PATIENCE, wait_until

DEFINITIONS = """
import fulmen as fm

events = fm.events("events", {"user_id": int, "action": str, "amount": int}, time="ts", keys=["user_id"])
orders = fm.events("orders", {"user_id": int, "order_id": str}, time="ts", keys=["user_id"], id="order_id")
request = fm.request({"user_id": int, "device": str, "taste": fm.vector(2)})
item = fm.candidate({"action": str, "price": int})
history = events.lookup(user_id=request.user_id)

fm.feature(lambda: history.count(), name="count")
fm.feature(lambda: history.sum("amount"), name="total")
fm.feature(lambda: history.mean("amount"), name="mean")
fm.feature(lambda: history.count() > 1, name="regular")
fm.feature(lambda: fm.now(), name="now")
fm.feature(lambda: request.device == "phone", name="on_phone")
fm.feature(lambda: request.taste, name="text_taste")
fm.feature(lambda: history.last("action"), name="text_last")
fm.feature(lambda: history.last_n("amount", 2), name="text_amounts")
fm.feature(lambda: history.counts_by("amount"), name="text_counts")
fm.feature(lambda: history.where(action=item.action).count(), name="item_count")
fm.feature(lambda: item.price * 2, name="item_double")
fm.feature(lambda: item.price / 2, name="item_half")
fm.feature(lambda: item.action, name="text_item")
"""


@cache
def _released(folder):
    (folder / "features").mkdir(parents=True)
    (folder / "features" / "features.py").write_text(DEFINITIONS)
    assert not fm.Project(folder).release().rejected
    return folder


def new_project(tmp_path_factory):
    root = tmp_path_factory.mktemp("api")
    shutil.copytree(_released(tmp_path_factory.getbasetemp() / "released_api"), root, dirs_exist_ok=True)
    return fm.Project(root)


def row(user, action="click", amount=1):
    return {"user_id": user, "action": action, "amount": amount, "ts": "2024-01-01T10:00:00Z"}


@contextmanager
def listening(app, receive_timeout=PATIENCE):
    """The URL of an ASGI app on loopback."""
    with listen("127.0.0.1", 0) as listener:
        # asyncio leaves it off for a socket that it did not make, and each answer would wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        protocol = partial(HeaderTimeoutProtocol, receive_timeout)
        server = uvicorn.Server(uvicorn.Config(app, http=protocol, log_config=None, lifespan="off"))
        url = url_of(*listener.getsockname()[:2])
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def served(project, **settings):
    """An httpx client, with the server's `replica` and `url` as attributes. It listens on loopback whatever `host`."""
    with (
        closing(Replica(project.settings.model_copy(update=settings), "tested")) as replica,
        listening(replica.app, replica.service.settings.receive_timeout) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE, verify=False) as client,
    ):
        client.replica, client.url = replica, url
        yield client


def samples(client, name, **labels):
    """Those of one scrape that have this name and these labels."""
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    found = [sample for family in families for sample in family.samples]
    return [one for one in found if name == one.name and labels.items() <= one.labels.items()]
