"""What runs on the cluster when a release goes through the Jobs API. Imports Ray.

Usage: `python -m fulmen.jobs.release.cluster.submitted SUBMISSION`, in a folder with the settings and the holdouts.
"""

import json
import os
import sys
from pathlib import Path

from fulmen.platform.cluster import join
from fulmen.platform.placement import in_working_folder
from fulmen.platform.settings import Settings

SETTINGS_FILE = ".fulmen-settings.json"


def _main(submission: int) -> None:
    from fulmen.jobs.release.cluster.fleet import ServerFleet
    from fulmen.jobs.release.cluster.on_ray import RayWorkers
    from fulmen.jobs.release.queue_runner import Runner
    from fulmen.platform.stores import Stores

    settings = in_working_folder(Settings(**json.loads(Path(SETTINGS_FILE).read_text())))
    join(os.environ["RAY_ADDRESS"])
    runner = Runner(Stores(settings), ServerFleet(settings), RayWorkers(None))
    runner.adopt(submission)
    runner.run(submission)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
