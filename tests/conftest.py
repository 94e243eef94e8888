import shutil
from functools import cache
from pathlib import Path

import cv2
import pytest
from hypothesis import settings

from segrun import Segmenter
from tests.export_cache import export_cached
from tests.support import DATA, SAMPLE, SCENE

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

LONG_TEST_MARKERS = {"slow", "peers", "gpu"}
LONG_TEST_TIMEOUT_SECONDS = 1200


def pytest_collection_modifyitems(items):
    for item in items:
        marker_names = {marker.name for marker in item.iter_markers()}
        if marker_names & LONG_TEST_MARKERS and "timeout" not in marker_names:
            item.add_marker(pytest.mark.timeout(LONG_TEST_TIMEOUT_SECONDS))


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("the real checkpoints and images are absent: set SEG_TEST_DATA")
    return DATA


@pytest.fixture(scope="session")
def edge_case_directory(data):
    """The sample's image and video, in the encodings that cameras and programs produce."""
    return data / "awkward"


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A function that exports a checkpoint, once per set of options."""

    @cache
    def copy_export(checkpoint, **options):
        return Path(
            shutil.copy(export_cached(checkpoint, options), tmp_path_factory.mktemp("export"))
        )

    return copy_export


@pytest.fixture(scope="session")
def real(data, exported):
    """A function that exports one of `REAL_MODELS` by name."""
    return lambda name, **options: exported(data / f"models/{name}.pt", **options)


@pytest.fixture(scope="session")
def sample(exported):
    return exported(SAMPLE)


@pytest.fixture(scope="session")
def model(sample):
    return Segmenter(sample, device="cpu")


@pytest.fixture
def scene():
    return cv2.imread(str(SCENE))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
