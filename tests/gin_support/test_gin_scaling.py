"""Ten times the Gin takes about ten times the work."""

import gin
import pytest

from mtflms.gin_support import gin_saving, gin_state
from mtflms.gin_support.gin_loading import Loader
from mtflms.launcher import launch
from mtflms.redaction import of_process
from mtflms.runtime import journal
from tests.work import lines_run


@gin.configurable(module="scaling_test")
def task(value=None):
    return value


STATEMENTS = {
    "unread macros": "m{0} = {0}",
    "read and unread macros": "read{0} = 1\nunread{0} = 1\ns{0}/task.value = %read{0}",
    "macros named like a parameter": "s{0}/value = 1",
    "references": "s{0}/task.value = [@t{0}/task(), @mtflms.SwapConfig]",
    "secrets": "m{0} = 'MADEUP{0}'\ns{0}/task.value = {{'password': %m{0}}}",
    "includes": "include 'empty.gin'\nimport os",
}


@pytest.fixture(autouse=True)
def clean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(journal, "_early_findings", {})
    (tmp_path / "empty.gin").touch()
    yield
    of_process.cache_clear()
    gin.clear_config()


def growth(work, small):
    """From `small` to ten times that, with what a run of any size costs taken off."""
    counts = []
    for size in (small, small, 2 * small, 11 * small):  # The first fills the caches.
        gin.clear_config()
        journal._early_findings.clear()
        of_process.cache_clear()
        counts.append(lines_run(work, size))
    return (counts[3] - counts[1]) / (counts[2] - counts[1])


@pytest.mark.parametrize("as_flags", [False, True])
@pytest.mark.parametrize("kind", STATEMENTS)
def test_loading_checking_and_saving(tmp_path, kind, as_flags):
    def work(size):
        statements = [STATEMENTS[kind].format(number) for number in range(size)]
        if as_flags and "named like" not in kind:  # As a flag, that is an error.
            launch.load_gin(Loader(), [], statements)
        else:
            (tmp_path / "a.gin").write_text("\n".join(statements))
            launch.load_gin(Loader(), ["a.gin"], [])
        gin_saving.own_config()

    assert growth(work, 21) < 13


def test_a_chain_of_macros_to_one_of_ours():
    def work(size):
        gin.parse_config(["m0 = @mtflms.SwapConfig", *(f"m{number + 1} = %m{number}" for number in range(size))])
        assert gin_saving.own_config().count(" = ") == len(gin_state.bindings())

    assert growth(work, 10) < 13
