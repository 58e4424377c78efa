import shlex

import gin
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms import ConfigError, SwapConfig
from mtflms.gin_support import gin_checks, gin_state
from mtflms.gin_support.gin_loading import Loader, origin_of
from mtflms.redaction import MASK, of_process, redacted

TEXT = "size = 3\n\nloading_test.job.width = %size\nloading_test.job.label = 'été'\n"


@gin.configurable(module="loading_test")
def job(width=1, label="", password=""):
    return width, label


@pytest.fixture(autouse=True)
def clean_gin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gin.clear_config()
    yield
    of_process.cache_clear()
    gin.clear_config()


def load(tmp_path, content, *params, name="a.gin"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    loader = Loader()
    loader.load([name], params)
    return loader.findings() + gin_checks.check_macros(loader.macros_mentioned)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.rstrip(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        TEXT + "\n  \n\t\n",
        "size = 3\nloading_test.job:\n  width = %size\n  label = 'été'",
    ],
)
def test_a_file_as_people_save_it_loads_like_a_clean_one(tmp_path, content):
    assert load(tmp_path, content) == []
    assert job() == (3, "été")
    assert origin_of(gin_state.key_of("job.width")).place == "a.gin, line 3"


@pytest.mark.parametrize("value", ["12GiB", "'12GiB'", " 12 GiB", "12g", "12288MiB", str(12 << 30), "75%"])
def test_a_size_needs_no_gin_quotes(value):
    Loader().load(params=[f"SwapConfig.budget={value}"])
    assert SwapConfig()._budget_bytes("a card", 16 << 30) == 12 << 30


def test_an_include_is_found_beside_its_file_and_in_a_package(tmp_path, monkeypatch):
    (tmp_path / "lib/own_package/gin").mkdir(parents=True)
    (tmp_path / "lib/own_package/gin/outer.gin").write_text("include 'inner.gin'")
    (tmp_path / "lib/own_package/gin/inner.gin").write_text(TEXT)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    Loader().load(["own_package/gin/outer.gin"])
    assert job() == (3, "été")


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ("\njob.widht = 2", r"(?s)a.gin, line 2: .*'widht'.*job.width=2"),
        ("jobb.width = 2", r"(?s)line 1: no configurable is called 'jobb'.*job.width=2"),
        ("job.width = @nothing_such", "no configurable is called 'nothing_such'"),
        ("job.label = plain", r"(?s)line 1.*job.label = 'plain'"),
        ("job.label = \u2018x\u2019", "straight quotes"),
        ("job.width = [1,\n2", "never closed"),
        ("job.width = " + "[" * 2000, "nested too deeply|too many nested"),
        ("job.width = {[1]: 2}", "line 1"),
        (TEXT.encode("cp1252"), "a.gin, line 4"),
        ("include 'a.gin'", "in a circle"),
        ("\ninclude 'absent.gin'", "a.gin, line 2 names 'absent.gin'"),
        ("job.width = %unset", "line 1 reads the macro 'unset'"),
        ("a = %b\nb = %a\njob.width = %a", "set from itself"),
    ],
)
def test_a_wrong_file_is_named_with_the_line_and_the_cure(tmp_path, content, error):
    with pytest.raises(ConfigError, match=error):
        load(tmp_path, content)


def test_only_an_operative_config_loses_what_is_stale(tmp_path):
    (finding,) = load(tmp_path, TEXT + "job.gone = 1\nunread = 2\njob.width = @gone()", name="operative_config.gin")
    assert (finding.code, finding.severity, len(finding.evidence)) == ("gin_stale_config", "warning", 2)
    assert job() == (3, "été")


def test_an_unused_macro_stops_a_run_only_as_a_parameters_name_on_the_command_line(tmp_path):
    findings = load(tmp_path, TEXT + "label = 'x'", "szie=4")
    assert [(f.code, f.severity) for f in findings] == [("gin_unused_macro", "warning")] * 2
    with pytest.raises(ConfigError, match="gin_unused_macro") as stop:
        load(tmp_path, TEXT, "link_bandwidth='1GB/s'")
    gin.clear_config()
    pasted = shlex.split(stop.value.finding.fix)[0].removeprefix("--gin_param=")
    assert load(tmp_path, TEXT, "link_bandwidth='1GB/s'", pasted) == []
    assert SwapConfig().link_bandwidth == "1GB/s"


def test_a_macro_that_a_later_binding_overrides_is_no_alarm(tmp_path):
    assert load(tmp_path, TEXT, "job.width=5") == []


@pytest.mark.parametrize("value", ["MADE", "MADE UP", "[\n  'a',\n  MADE]", "'MADE", "'a://b:MADE@c' 1"])
def test_a_secret_that_gin_cannot_parse_is_not_quoted(tmp_path, value):
    for content, params in ((f"job.password = {value}", []), ("", [f"job.password={value}"])):
        with pytest.raises(ConfigError) as stop:
            load(tmp_path, content, *params)
        assert "MADE" not in str(stop.value)


@pytest.mark.parametrize("line", ["job.password = 'MADEUP'", "job.label = ['a://b:MADEUP@c']", "job.password = 1234"])
def test_gin_that_was_copied_from_a_report_never_runs_with_a_mask(tmp_path, line):
    with pytest.raises(ConfigError, match=r"a.gin, line 2.* has a mask"):
        load(tmp_path, redacted(f"job.width = 2\n{line}"))


def test_a_later_binding_takes_the_place_of_a_mask(tmp_path):
    assert load(tmp_path, f"job.label = '{MASK}'", "job.label='real'") == []
    assert job() == (1, "real")


def test_macros_and_includes_go_deep(tmp_path):
    for depth in range(100):
        (tmp_path / f"{depth}.gin").write_text(f"m{depth} = %m{depth + 1}\ninclude '{depth + 1}.gin'")
    (tmp_path / "100.gin").write_text("m100 = 7")
    assert load(tmp_path, "job.width = %m0\ninclude '0.gin'") == []
    assert job() == (7, "")


words = st.sampled_from(
    [*"=[](){}%@:,'\n -/\\#", "job.width", "job", "a", "1", "import ", "include ", "SwapConfig.budget"]
)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from(["", "job.width=", "a="]), st.lists(words, max_size=8).map("".join))
def test_any_flag_loads_or_is_refused_with_its_text(start, rest):
    gin.clear_config()
    try:
        Loader().load(params=[start + rest])
    except ConfigError as error:
        assert repr(start + rest) in str(error)
        assert error.finding.fix
    else:
        assert all(origin_of(key).kind == "command" for key in gin_state.bindings())
