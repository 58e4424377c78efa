import codecs
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.errors import ConfigError
from mtflms.files import cache_dir, detect_encoding, read_text, write_atomically

QUICK = settings(derandomize=True, deadline=None, database=None)
LINES = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"), max_size=12), max_size=4)
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "saved.txt"

    def read_back(data, **limit):
        path.write_bytes(data)
        return read_text(path, **limit)

    return read_back


@QUICK
@given(LINES, st.sampled_from(MARKED), st.sampled_from(["\n", "\r\n", "\r"]))
def test_text_reads_the_same_however_it_was_saved(read, lines, encoding, newline):
    assert read(("\ufeff" + newline.join(lines)).encode(encoding)) == "\n".join(lines)
    assert read(newline.join(lines).encode()) == "\n".join(lines)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["name = 'café €'\n", "# café"])
def test_text_without_a_mark(read, encoding, text):
    assert read(text.encode(encoding)) == text


def test_a_head_that_ends_inside_a_character_is_still_utf_8():
    assert detect_encoding("a€".encode()[:-1]) == "utf-8"


@QUICK
@given(st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF32_BE]), st.binary(max_size=24))
def test_any_bytes_give_clean_text_or_a_refusal(read, mark, data):
    try:
        text = read(mark + data)
    except ConfigError as error:
        assert "not a text file" in str(error)
    else:
        assert not {"\0", "\r"} & set(text)


def test_the_limit_is_exact(read):
    assert read(b"a" * 8, limit_bytes=8) == "a" * 8
    with pytest.raises(ConfigError, match="limit of 8 B"):
        read(b"a" * 9, limit_bytes=8)


@pytest.mark.parametrize("name", ["missing.txt", "."])
def test_what_cannot_be_read_is_named(tmp_path, name):
    with pytest.raises(ConfigError, match=f"Cannot read {tmp_path}"):
        read_text(tmp_path / name)


def test_writing_makes_the_folder_replaces_the_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "new" / "report.json"
    write_atomically(path, b"old")
    write_atomically(str(path), "é\udc80")
    assert path.read_bytes() == "é\\udc80".encode()
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupted_write_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "report.json"
    path.write_text("old")

    def write_half(partial, content):
        partial.write_text(content.decode()[:1])
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(path, "new")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_the_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_dir() == tmp_path / ".cache" / "mtflms"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert cache_dir() == tmp_path / "other" / "mtflms"
