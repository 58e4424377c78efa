import pytest


@pytest.fixture(autouse=True)
def first_rank(monkeypatch):
    for variable in ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "TF_CONFIG"):
        monkeypatch.delenv(variable, raising=False)
