"""A name means the file that it means to Gin itself."""

import io
import sys

import gin
import pytest
from gin import config as gin_config

from mtflms import ConfigError
from mtflms.gin_support.gin_loading import Loader

FILES = ["lib/finding/a.gin", "lib/finding/sub/a.gin", "lib/finding/sub/deep/a.gin", "other/finding/sub/a.gin"]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"source = {name!r}")
        (tmp_path / name).with_name("__init__.py").touch()
    (tmp_path / "lib/finding/sub/module.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.setattr(gin_config, "_LOCATION_PREFIXES", [""])
    monkeypatch.setattr(gin_config, "_FILE_READERS", gin_config._FILE_READERS[:2])  # Without any of TensorFlow's.
    yield
    gin.clear_config()
    for name in [name for name in sys.modules if name.partition(".")[0] == "finding"]:
        del sys.modules[name]


def source_by(load, name):
    gin.clear_config()
    load(name)
    return gin.query_parameter("%source")


def ours(name):
    Loader().load([name])


@pytest.mark.parametrize(
    ("prefixes", "name"),
    [
        ([], "finding.sub/a.gin"),
        ([], "finding.sub/deep/a.gin"),
        ([], "finding/sub.deep/a.gin"),
        ([], "finding.sub.module/a.gin"),
        (["finding.sub"], "a.gin"),
        (["finding/sub/"], "deep/a.gin"),
        (["absent.package", "finding"], "sub/a.gin"),
        (["finding.sub.deep", "other/finding/sub"], "a.gin"),
        (["other/finding/sub", "finding.sub.deep"], "a.gin"),
        (["other"], "finding/sub/a.gin"),
    ],
)
def test_a_package_path_loads_what_gin_loads(prefixes, name, caplog):
    for prefix in prefixes:
        gin.add_config_file_search_path(prefix)
    loaded = source_by(ours, name)
    included = source_by(lambda name: Loader().load(params=[f"include {name!r}"]), name)
    assert not caplog.records
    assert loaded == included == source_by(gin.parse_config_file, name)


def test_finding_a_file_imports_no_package():
    ours("finding.sub.deep/a.gin")
    assert "finding" not in sys.modules


@pytest.mark.parametrize("name", ["a.gin", "store://a.gin"])
def test_a_registered_reader_is_asked(name):
    gin_config.register_file_reader(lambda path: io.BytesIO("source = 'été'".encode()), lambda path: path == name)
    assert source_by(ours, name) == source_by(gin.parse_config_file, name) == "été"


def test_a_readers_failure_is_named():
    gin_config.register_file_reader(lambda path: {}["no access"], lambda path: True)
    with pytest.raises(ConfigError, match=r"Cannot read a\.gin: 'no access'"):
        ours("a.gin")


@pytest.mark.parametrize("name", ["finding.sub/b.gin", "finding.gone/a.gin", "other/a.gin", "sys/a.gin", "./.x/a.gin"])
def test_a_file_that_is_in_no_package_is_refused(name, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match="is not a file here"):
        ours(name)
