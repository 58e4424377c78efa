import os
from unittest import mock

import pytest

from tests.caches import new_cache
from tests.isolation import forget_other_runs

# Before any test imports TensorFlow: nothing may ask a cloud metadata server for credentials.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["MTFLMS_REPLAN"] = "0"  # What a test sees must not depend on how long its steps take.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def pytest_addoption(parser):
    parser.addoption(
        "--reverse", action="store_true", help="Run the tests last to first, to find any that need an order."
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("reverse"):
        items.reverse()


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with mock.patch.dict(os.environ, new_cache(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(autouse=True)
def _nothing_is_left_for_the_next_test():
    yield
    forget_other_runs()
