import pytest


@pytest.fixture(autouse=True)
def _always_hurried(hurried):
    pass
