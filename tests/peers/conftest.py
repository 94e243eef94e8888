import os

import pytest

from benchmarks.peers import OFFLINE_VARIABLES, PEERS_BIN, WORKERS_DIRECTORY
from tests.support import run_subprocess


@pytest.fixture
def peer():
    """A function that runs a program in the peers' environment, and returns its last output line.

    The program can import the benchmark workers, and modules in the directories of `path`.
    """
    assert PEERS_BIN.is_dir(), "Run: make install-peers"

    def run_program(program, *arguments, path=()):
        python_path = os.pathsep.join(map(str, [*path, WORKERS_DIRECTORY]))
        environment = os.environ | OFFLINE_VARIABLES | {"PYTHONPATH": python_path}
        completed = run_subprocess(
            "python", "-c", program, *arguments, bin_directory=PEERS_BIN, env=environment
        )
        return completed.stdout.strip().rpartition("\n")[2]

    return run_program
