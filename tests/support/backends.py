"""Real Redis, Redis Cluster, Sentinel, PostgreSQL and S3 servers on loopback, for tests and benchmarks.

Each class is a context manager. The `*_server` fixtures last for a session, and each use of a `*_url` fixture gets an
empty prefix, database or bucket on one. A test that stops, pauses or empties a server leaves it running.
"""

import importlib.util
import itertools
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import httpx
import psutil
import pytest

HOST = "127.0.0.1"
#: Every server asks for it, so a test can look for it in messages.
PASSWORD = "hush-hush"
#: Without the first, the AWS SDK asks a cloud's metadata address who it is.
AWS_VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": PASSWORD,
    "AWS_DEFAULT_REGION": "us-east-1",
}

_PATIENCE = 120
_SLOTS = 16384
# A port is chosen some time before its server binds it, so each test process counts through a range of its own.
_PORTS = 2500
_FIRST_PORT = 12000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 8 * _PORTS
_port_numbers = itertools.count(secrets.randbelow(_PORTS))


class MissingServerError(Exception):
    """Its text says what to install."""


def free_port():
    """Below the ports of outgoing connections, one of which could take it while its server restarts."""
    while True:
        port = _FIRST_PORT + next(_port_numbers) % _PORTS
        with suppress(OSError), socket.create_server((HOST, port)):
            return port


def _need_module(name):
    if importlib.util.find_spec(name) is None:
        raise MissingServerError(f"{name} is not installed: pip install -e '.[dev]'")


class Server:
    """One process. It keeps its port and folder when it is stopped and started again."""

    stop_signal = signal.SIGKILL

    def __init__(self):
        self.port = free_port()
        self.process = None
        self.account = {}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="fulmen-server-"))
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def prepare(self):
        """Fills the folder before the first start."""

    def start(self):
        output = self.folder / "output.log"
        with output.open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self.account
            )
        deadline = time.monotonic() + _PATIENCE
        while not self.answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{type(self).__name__} did not start:\n{output.read_text()}")
            time.sleep(0.02)

    def stop(self):
        """Abruptly, as a crash would."""
        if self.process is not None and self.process.poll() is None:
            self.resume()
            self.process.send_signal(self.stop_signal)
            self.process.wait(_PATIENCE)

    def restart(self):
        self.stop()
        self.start()

    def pause(self):
        """Connections stay open, and nothing answers."""
        self._signal_all(signal.SIGSTOP)

    def resume(self):
        self._signal_all(signal.SIGCONT)

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def paused(self):
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def _signal_all(self, number):
        self.process.send_signal(number)
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)


class Redis(Server):
    """It saves only on `client.save()`, so a restart empties it or brings back that snapshot."""

    def __init__(self, *options):
        super().__init__()
        self.program = shutil.which("redis-server") or shutil.which("valkey-server")
        if self.program is None:
            raise MissingServerError("redis-server is not on PATH: apt install redis-server, or brew install redis")
        _need_module("redis")
        import redis

        self.options = options
        self.client = redis.Redis(HOST, self.port, password=PASSWORD, retry=None, socket_timeout=_PATIENCE)
        #: As for a cluster.
        self.nodes = [self]

    def command(self):
        address = ["--bind", HOST, "--port", str(self.port), "--requirepass", PASSWORD, "--masterauth", PASSWORD]
        return [self.program, *address, "--save", "", *self.options]

    def answers(self):
        import redis

        with suppress(redis.ConnectionError):
            return self.client.ping()
        return False

    def new_url(self):
        return f"redis://:{PASSWORD}@{HOST}:{self.port}?prefix={secrets.token_hex(4)}"


class RedisCluster:
    """Three primaries, each a `Redis` in `nodes`."""

    def __init__(self, more_options=tuple):
        """`more_options()` gives those of one node."""
        options = "--cluster-enabled", "yes", "--cluster-node-timeout", "600000", "--cluster-port"
        self.nodes = [Redis(*more_options(), *options, str(free_port())) for _ in range(3)]

    def __enter__(self):
        with ExitStack() as stack:
            for number, node in enumerate(self.nodes):
                run = stack.enter_context(node).client.execute_command
                first, end = (_SLOTS * edge // len(self.nodes) for edge in (number, number + 1))
                run("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
                run("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
                for earlier in self.nodes[:number]:
                    run("CLUSTER", "MEET", HOST, earlier.port, earlier.options[-1])
            self.wait_until_whole()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def wait_until_whole(self):
        """A node refuses commands for its first two seconds."""
        deadline = time.monotonic() + _PATIENCE
        while any(node.client.cluster("INFO")["cluster_state"] != "ok" for node in self.nodes):
            assert time.monotonic() < deadline, "the cluster did not form"
            time.sleep(0.05)

    def new_url(self):
        return self.nodes[0].new_url().replace("redis://", "redis+cluster://")


class Sentinel(Redis):
    """It watches the primary at a port as the service "main", with a quorum of one."""

    def __init__(self, primary_port, *options):
        super().__init__(*options)
        self._primary_port = primary_port

    def prepare(self):
        lines = [
            f"sentinel monitor main {HOST} {self._primary_port} 1",
            f"sentinel auth-pass main {PASSWORD}",
            # A test starts each failover itself, so that a slow machine cannot.
            "sentinel down-after-milliseconds main 600000",
            # A failover that a busy machine spoils is tried again after twice this time, by default six minutes.
            "sentinel failover-timeout main 10000",
        ]
        (self.folder / "sentinel.conf").write_text("\n".join(lines) + "\n")

    def command(self):
        address = ["--bind", HOST, "--port", str(self.port), "--requirepass", PASSWORD]
        return [self.program, "sentinel.conf", "--sentinel", *address, *self.options]

    def new_url(self):
        return super().new_url().replace("redis://", "redis+sentinel://").replace("?", "/main?")


class Postgres(Server):
    #: Its immediate shutdown, which takes its children along.
    stop_signal = signal.SIGQUIT

    def __init__(self):
        super().__init__()
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
        initdb = shutil.which("initdb") or (debian and debian[-1])
        if not initdb:
            raise MissingServerError("PostgreSQL is not installed: apt install postgresql, or brew install postgresql")
        _need_module("psycopg")
        self.programs = Path(initdb).resolve().parent
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def prepare(self):
        password_file = self.folder / "password"
        password_file.write_text(PASSWORD)
        if self.account:
            for path in (self.folder, password_file):
                os.chown(path, self.account["user"], self.account["group"])
        options = ["--username=fulmen", "--pwfile=password", "--auth=md5", "--encoding=UTF8", "--locale=C", "--no-sync"]
        command = [self.programs / "initdb", *options, "data"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **self.account)
        if done.returncode:
            raise RuntimeError(f"initdb failed:\n{done.stderr}")

    def command(self):
        settings = ["-c", "fsync=off", "-c", "autovacuum=off", "-c", "shared_buffers=32MB", "-c", "jit=off"]
        return [self.programs / "postgres", "-D", "data", "-h", HOST, "-p", str(self.port), "-k", "", *settings]

    def answers(self):
        import psycopg

        with suppress(psycopg.OperationalError), self.connect():
            return True
        return False

    def connect(self, url=None):
        import psycopg

        return psycopg.connect(url or self._url("postgres"), autocommit=True)

    def new_url(self):
        database = f"test_{secrets.token_hex(4)}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {database}")
        return self._url(database)

    def _url(self, database):
        return f"postgresql://fulmen:{PASSWORD}@{HOST}:{self.port}/{database}"


class S3(Server):
    """Moto's server. It keeps objects in memory, so a restart empties it. Clients need AWS_VARIABLES."""

    def __init__(self):
        super().__init__()
        _need_module("moto")
        self.endpoint = f"http://{HOST}:{self.port}"

    def prepare(self):
        self.account = {"env": os.environ | AWS_VARIABLES}

    def command(self):
        return [sys.executable, "-m", "moto.server", "--host", HOST, "--port", str(self.port)]

    def answers(self):
        with suppress(OSError), socket.create_connection((HOST, self.port)):
            return True
        return False

    def new_url(self):
        bucket = f"test-{secrets.token_hex(4)}"
        httpx.put(f"{self.endpoint}/{bucket}", trust_env=False, timeout=_PATIENCE).raise_for_status()
        return f"s3://{bucket}/log?endpoint_override={HOST}:{self.port}&scheme=http&region=us-east-1"


class ExternalS3:
    """A server that is already running at TEST_S3_ENDPOINT. It has to take the keys in AWS_VARIABLES."""

    def __init__(self, endpoint):
        self.endpoint = endpoint

    def paused(self):
        pytest.skip("only a server that the tests started can be paused")

    def new_url(self):
        from pyarrow import fs

        scheme, _, address = self.endpoint.partition("://")
        bucket, options = (
            f"test-{secrets.token_hex(4)}",
            f"endpoint_override={address}&scheme={scheme}&region=us-east-1",
        )
        fs.FileSystem.from_uri(f"s3://{bucket}?{options}&allow_bucket_creation=true")[0].create_dir(bucket)
        return f"s3://{bucket}/log?{options}"


def installed(kind):
    """A server that is not yet started. Skips the test if its program is missing, unless REQUIRE_SERVERS=1."""
    try:
        return kind()
    except MissingServerError as error:
        advice = str(error)
    (pytest.fail if os.environ.get("REQUIRE_SERVERS") == "1" else pytest.skip)(advice)


@pytest.fixture(scope="session")
def redis_server():
    with installed(Redis) as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster_server():
    with installed(RedisCluster) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    with installed(Postgres) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    endpoint = os.environ.get("TEST_S3_ENDPOINT")
    with (
        nullcontext(ExternalS3(endpoint)) if endpoint else installed(S3) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in AWS_VARIABLES.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def short_linger(monkeypatch):
    """For tests with no request under way while old keys are deleted."""
    if importlib.util.find_spec("hiredis") and importlib.util.find_spec("redis"):
        monkeypatch.setattr("fulmen.platform.online.redis._LINGER_SECONDS", 0.01)


@pytest.fixture
def redis_url(redis_server):
    return redis_server.new_url()


@pytest.fixture
def redis_cluster_url(redis_cluster_server):
    return redis_cluster_server.new_url()


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.new_url()


@pytest.fixture
def s3_url(s3_server):
    return s3_server.new_url()
