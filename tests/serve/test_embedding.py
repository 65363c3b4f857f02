"""The manual's Ray Serve deployment answers, and follows a release on all its replicas."""

import os
import socket

import httpx
import pytest

import fulmen as fm
from fulmen.platform.runtime.ray_access import start_local_ray
from fulmen.platform.runtime.supervisor import supervised
from tests.manual.pages import ROOT, blocks
from tests.manual.scenes import begin_quick_start
from tests.support.servers import wait_until


def deploy(test, folder):
    root, port = test.receive()
    start_local_ray(folder)
    from ray import serve

    os.chdir(root)
    names = {"__name__": "__main__"}
    exec(next(block.text for block in blocks(ROOT / "docs/embedding.md") if block.file), names)
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(names["app"])
    test.send("deployed")
    test.receive()


@pytest.mark.ray
def test_the_deployment_ranks_and_follows_a_release(tmp_path):
    root = begin_quick_start(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with supervised(f"{__name__}:deploy") as driver, httpx.Client(trust_env=False, timeout=60) as client:
        driver.send((root, port))
        assert driver.receive() == "deployed"

        def ask(user_id=7):
            body = {"user_id": user_id, "categories": ["toys", "cars"], "at": "2025-03-05"}
            return client.post(f"http://127.0.0.1:{port}", json=body)

        def rankings():
            return {tuple(ask().raise_for_status().json()) for _ in range(20)}

        assert rankings() == {("cars", "toys")}
        assert ask("seven").status_code == 422

        (file,) = (path for path in (root / "features").iterdir() if "def category_clicks_7d" in path.read_text())
        before, name, after = file.read_text().partition("def category_clicks_7d")
        file.write_text(before + name + after.replace("return ", "return -", 1))
        assert fm.Project(root).release().released == ["category_clicks_7d"]
        wait_until(lambda: rankings() == {("toys", "cars")})
