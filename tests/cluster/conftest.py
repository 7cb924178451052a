import os
import tempfile
from pathlib import Path

import pytest

# These tests need the hosts that `make cluster` runs them beside.
collect_ignore_glob = [] if "HEADRACE_TEST_HOSTS" in os.environ else ["*"]

pytest.register_assert_rewrite("cluster.jobs")


@pytest.fixture
def folder():
    """A folder that both hosts see. A failed test shows its jobs' output."""
    from cluster.jobs import Folder, kill, statuses

    folder = Folder(Path(tempfile.mkdtemp(dir="/run/shared")))
    yield folder
    kill(folder.holds)
    statuses(folder.launchers)
    print(folder.output)
