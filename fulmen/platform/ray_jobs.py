"""Running one of Fulmen's modules as a job on a cluster, through Ray's Jobs API. Imports Ray."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ray.job_submission import JobSubmissionClient

from fulmen.errors import InputError
from fulmen.platform.settings import Settings


class JobsApi:
    """Constructing one shows that the dashboard answers."""

    def __init__(self, settings: Settings) -> None:
        url = str(settings.ray_dashboard_url)
        try:
            # Else RAY_ADDRESS would win over the argument, and may name another cluster.
            with _variable("RAY_API_SERVER_ADDRESS", url):
                self.client = JobSubmissionClient(url)
        except Exception as error:
            raise InputError(f"Cannot use the Ray dashboard at {url}: {error}") from None

    def submit(self, module: str, argument: object, folder: Path, *, kind: str) -> str:
        """Starts `python -m MODULE ARGUMENT` in a copy of the folder, and returns the job's ID.

        Settings belong in the folder: the dashboard shows a job's command and variables, and URLs hold passwords.
        """
        return self.client.submit_job(
            entrypoint=f"python -P -m {module} {argument}",
            runtime_env={"working_dir": str(folder)},
            metadata={"fulmen": kind},
        )


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before
