import pytest

from tests.teachers.echo import Spy


@pytest.fixture
def spy(tmp_path):
    return Spy(tmp_path)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"
