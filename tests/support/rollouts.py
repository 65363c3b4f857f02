"""What the tests of releasing to a running server share."""

import json
import os
import subprocess

import fulmen as fm
from tests.support.servers import FULMEN, PATIENCE

SOURCES = """
import fulmen as fm

events = fm.events("events", {"user_id": int, "amount": int}, time="ts", keys=["user_id"])
request = fm.request({"user_id": int, "bid": int, "device": str})
history = events.lookup(user_id=request.user_id)
"""
#: The sample rejects this feature, with the Ray job in which it was validated.
REPORTS_ITS_RAY_JOB = """
@fm.udf(returns=int)
def refuse(values):
    import os
    raise ValueError(f"in the job {os.environ.get('RAY_JOB_ID')}")
fm.feature(lambda: refuse(history.count()), name="refused")
"""


def define(root, file, **features):
    lines = ["import os", "import fulmen as fm", "from sources import history, request"]
    lines += [f"fm.feature(lambda: {body}, name={name!r})" for name, body in features.items()]
    (root / "features" / f"{file}.py").write_text("\n".join(lines))
    return f"features/{file}.py"


def command(root, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "FULMEN_"))}
    done = subprocess.run(
        [*FULMEN, "--project", root, *arguments, "--json"],
        capture_output=True,
        text=True,
        env=environment | variables,
        timeout=PATIENCE,
    )
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def releases_held(root):
    return [replica["release"] for replica in fm.Project(root).status()["replicas"]]
