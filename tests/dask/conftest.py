import pytest


@pytest.fixture(autouse=True)
def synchronous():
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        yield
