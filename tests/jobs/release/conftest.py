from contextlib import ExitStack, closing

import pytest

from tests.support.canaries import ScriptedReplica


@pytest.fixture
def start_replica():
    """Starts a ScriptedReplica, which runs until the test ends."""
    with ExitStack() as replicas:
        yield lambda *arguments, **options: replicas.enter_context(closing(ScriptedReplica(*arguments, **options)))
