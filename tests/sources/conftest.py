from functools import partial

import pytest

from tests.sources.reading import saved


@pytest.fixture
def save(tmp_path):
    return partial(saved, tmp_path)
