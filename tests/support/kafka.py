"""librdkafka's mock cluster and a small schema registry, both on loopback, and projects that they feed.

The mock makes a topic of four partitions on first use, and keeps the last 5 MB of each.
"""

import io
import json
import secrets
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fastavro
import pyarrow as pa
from confluent_kafka import Producer

import fulmen as fm
from fulmen.planner.layout import SEQUENCE, TIME
from fulmen.platform.stores import Stores

_CLUSTER = """
import sys, confluent_kafka
owner = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
(broker,) = owner.list_topics().brokers.values()
print(f"{broker.host}:{broker.port}", flush=True)
sys.stdin.read()
"""


class Broker:
    """A context manager. It has a process of its own, so that it can be frozen."""

    def __enter__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-c", _CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.address = self._process.stdout.readline().strip()
        self.producer = self.new_producer()
        return self

    def __exit__(self, *_):
        self.producer.close()
        self._process.communicate()

    def new_producer(self, **options):
        return Producer({"bootstrap.servers": self.address, "log_level": 0, "linger.ms": 1} | options)

    def topic(self, name=None):
        return Topic(self, name or f"topic-{secrets.token_hex(4)}")

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


class Topic:
    def __init__(self, broker, name):
        self.name, self.url, self._producer = name, f"kafka://{broker.address}/{name}", broker.producer
        self._producer.list_topics(name)

    def send(self, *values, partition=0, **options):
        """Whatever is not bytes or None goes as JSON. With no partition, the values go to each in turn."""
        for number, value in enumerate(values):
            content = value if isinstance(value, bytes | None) else json.dumps(value).encode()
            target = number % 4 if partition is None else partition
            self._producer.produce(self.name, content, partition=target, **options)
        assert not self._producer.flush()


def with_streams(project, settings="", **streams):
    """The project with these in its fulmen.toml. A stream is a topic, or a topic and more lines for its table."""
    lines = [settings]
    for source, stream in streams.items():
        topic, more = stream if isinstance(stream, tuple) else (stream, "")
        # The mock holds a fetch for all of this time, where a real broker answers as soon as it has a message.
        options = "" if "options" in more else 'options = { "fetch.wait.max.ms" = 5 }'
        lines += [f"[streams.{source}]", f'url = "{topic.url}"', options, more]
    (project.settings.root / "fulmen.toml").write_text("\n".join(lines))
    return fm.Project(project.settings.root)


def logged(project, source, *columns):
    """The rows of the event log in their order, as the values of one column or as tuples."""
    stores = Stores(project.settings)
    declared = stores.registered_sources()[source]
    types = {name: declared.input_columns[name] for name in columns}
    tables = list(stores.log.scan(declared, types, position=stores.log.position()))
    rows = pa.concat_tables(tables).drop_columns([TIME, SEQUENCE]).to_pylist() if tables else []
    return [tuple(row.values()) if len(columns) > 1 else row[columns[0]] for row in rows]


def stream_of(project):
    (stream,) = project.status()["streams"]
    return stream


@contextmanager
def consuming(project):
    """A consumer runs in a thread for the length of the block. It yields the future of its report."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        report = thread.submit(project.consume, stop=stop)
        try:
            yield report
        finally:
            stop.set()
        report.result()


class SchemaRegistry(ThreadingHTTPServer):
    """A context manager. Set `status` to have it fail, and `login` to the Authorization header that it has to get."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RegistryHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.entries, self.asked, self.status, self.login = {}, [], None, None
        self._named = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def register(self, number, schema, references=()):
        """Returns what encodes a record. A reference is the number of a schema that was registered before."""
        named = [{"name": "any", "subject": f"subject {other}", "version": 1} for other in references]
        entry = {"schema": json.dumps(schema), "references": named}
        self.entries |= {f"/schemas/ids/{number}": entry, f"/subjects/subject%20{number}/versions/1": entry}
        parsed = fastavro.parse_schema(schema, self._named if references else (named := {}))
        self._named |= {} if references else named

        def encode(record):
            content = io.BytesIO()
            fastavro.schemaless_writer(content, parsed, record)
            return b"\0" + number.to_bytes(4) + content.getvalue()

        return encode


class _RegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry = self.server
        registry.asked.append(self.path)
        if registry.status or registry.login != self.headers["Authorization"]:
            status, answer = registry.status or 401, {"error_code": 1}
        elif self.path in registry.entries:
            status, answer = 200, registry.entries[self.path]
        else:
            status, answer = 404, {"error_code": 40403 if self.path.startswith("/schemas/") else 404}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass
