"""Starting, joining and stopping Ray."""

import signal
import socket

import pytest
from typer.testing import CliRunner

import fulmen as fm
from fulmen.cli.app import app
from fulmen.platform.runtime.supervisor import supervised
from tests.support.rollouts import REPORTS_ITS_RAY_JOB, SOURCES, define
from tests.support.rollouts import command as run_command
from tests.support.servers import PATIENCE, fulmen_serve, wait_until


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("lifecycle")
    (root / "features").mkdir()
    (root / "features" / "next.py").write_text(
        "import fulmen as fm; fm.feature(lambda: fm.request({'x': int}).x + 1, name='next')"
    )
    assert fm.Project(root).release().released == ["next"]
    return root


def refusal(root, *options, **variables):
    with fulmen_serve(root, *options, **variables) as command:
        output = command.process.communicate(timeout=PATIENCE)[0]
    assert command.process.returncode == 1
    assert "Traceback" not in output
    return output


@pytest.mark.parametrize("options", [(), ("--no-ray",)])
def test_a_port_in_use_is_named(root, options):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is already in use" in refusal(root, "--port", str(port), *options)


def early_refusal(root, *options):
    """One that comes before anything is started, and so needs no process of its own."""
    with pytest.raises(fm.FulmenError) as raised:
        CliRunner().invoke(app, ["--project", str(root), "serve", *options], catch_exceptions=False)
    return str(raised.value)


def test_replicas_need_ray(root):
    assert "--replicas" in early_refusal(root, "--no-ray", "--replicas", "2")


def test_a_range_of_replicas_has_to_rise(root):
    assert "--replicas cannot be '3:2'" in early_refusal(root, "--replicas", "3:2")


def test_a_folder_that_is_no_project_is_refused(tmp_path):
    assert "not a Fulmen project" in early_refusal(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.ray
def test_an_address_with_no_ray_is_named(root):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"Cannot join the Ray at {address}" in refusal(root, FULMEN_RAY_ADDRESS=address)


@pytest.mark.ray
def test_an_interrupt_during_start_up_leaves_nothing(root):
    with fulmen_serve(root) as command:
        wait_until(lambda: "raylet" in command.processes().values())
        assert command.stop(signal.SIGINT) == 0
        assert command.leftovers() == []


@pytest.mark.ray
def test_a_ray_in_the_settings_is_joined_and_left_running(root):
    with supervised("tests.support.bare_ray:main") as cluster:
        address, token = cluster.receive()
        variables = {"RAY_AUTH_TOKEN_PATH": token, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with fulmen_serve(root, "--replicas", "1:2", FULMEN_RAY_ADDRESS=address, **variables) as command:
            assert command.client.post("/v1/features", json={"request": {"x": 1}}).json()["features"] == {"next": 2}
            assert "raylet" not in command.processes().values()
            cluster.send("applications")
            assert cluster.receive() == ["fulmen"]
            assert command.stop(signal.SIGTERM) == 0
            assert command.leftovers() == []
        cluster.send("applications")
        assert cluster.receive() == []

        # With no server, a release is still validated on that Ray, after a command that does not wait has ended.
        (root / "features" / "sources.py").write_text(SOURCES)
        fm.Project(root).ingest("events", [{"user_id": 7, "amount": 1, "ts": "2024-01-01"}])
        file = define(root, "job", shipped="history.count()")
        with (root / file).open("a") as definitions:
            definitions.write(REPORTS_ITS_RAY_JOB)
        report = run_command(root, "release", file, "--no-wait", FULMEN_RAY_ADDRESS=address, **variables)
        assert report["queued"] == ["refused", "shipped"]
        wait_until(lambda: fm.Project(root).history("shipped")["live"])
        assert "in the job 0" in fm.Project(root).history("refused")["changes"][0]["reason"]
