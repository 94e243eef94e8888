"""The files in samples/."""

from tests.support import SAMPLE


def test_the_sample_model_is_small():
    assert SAMPLE.stat().st_size < 2_000_000
