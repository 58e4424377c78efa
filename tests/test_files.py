import codecs
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms import files
from mtflms.errors import ConfigError
from mtflms.files import Encoding, cache_dir, read_lines, read_text, write_atomically

QUICK = settings(derandomize=True, deadline=None, database=None)
LINES = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"), max_size=12), max_size=4)
MARKED = ["utf-8", "utf-16-le", "utf-16-be"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "saved.txt"

    def read_back(data, **options):
        path.write_bytes(data)
        return read_text(path, **options)

    return read_back


@QUICK
@given(LINES, st.sampled_from(MARKED), st.sampled_from(["\n", "\r\n", "\r"]))
def test_text_reads_the_same_however_it_was_saved(read, lines, encoding, newline):
    assert read(("\ufeff" + newline.join(lines)).encode(encoding)) == "\n".join(lines)
    assert read(newline.join(lines).encode()) == "\n".join(lines)


@pytest.mark.parametrize(
    ("name", "text"),
    [("cp1252", "café €"), ("latin-1", "café"), ("shift_jis", "日本語"), ("koi8-r", "язык"), ("utf-16le", "café")],
)
def test_another_encoding_is_refused_until_it_is_named(read, name, text):
    with pytest.raises(ConfigError, match=r"line 1, is not UTF-8 text.*\n.*save the file as UTF-8"):
        read(text.encode(name))
    assert read(text.encode(name), encoding=Encoding(name)) == text


def test_a_byte_order_mark_overrules_the_named_encoding(read):
    assert read("été".encode("utf-8-sig"), encoding=Encoding("windows-1252")) == "été"


@pytest.mark.parametrize("name", ["", "ansi-ish", "hex", "a\0"])
def test_what_is_no_encoding_is_refused(name):
    with pytest.raises(ConfigError, match=r"Some\.binding is .* not an encoding"):
        Encoding(name, "Some.binding")


@QUICK
@given(LINES, st.sampled_from(MARKED), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 9))
def test_a_stream_has_the_same_lines_and_finds_a_bad_one_wherever_its_blocks_end(
    tmp_path_factory, lines, encoding, newline, block_bytes
):
    path = tmp_path_factory.getbasetemp() / "stream.txt"
    good = ("\ufeff" + newline.join([*lines, "last"])).encode(encoding)
    with mock.patch.object(files, "_BLOCK_BYTES", block_bytes):
        path.write_bytes(good)
        assert list(read_lines(path)) == [f"{line}\n" for line in [*lines, "last"]]
        path.write_bytes(good + f"{newline}\udc92{newline}more".encode(encoding, "surrogatepass"))
        with pytest.raises(ConfigError, match=f"line {len(lines) + 2}, is not {encoding[:5].upper()}"):
            list(read_lines(path))


def test_a_file_that_ends_inside_a_character_is_refused(read):
    with pytest.raises(ConfigError, match=r"line 2, .* 0xE2"):
        read("a\n€".encode()[:-1])


def test_a_line_without_end_is_refused(tmp_path):
    (path := tmp_path / "long.txt").write_text("short\n" + "a" * (files.MAX_LINE_CHARACTERS + 1))
    with pytest.raises(ConfigError, match="line 2, is longer than"):
        list(read_lines(path))


@QUICK
@given(st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF32_BE]), st.binary(max_size=24))
def test_any_bytes_give_clean_text_or_a_refusal(read, mark, data):
    try:
        text = read(mark + data)
    except ConfigError as error:
        assert "saved.txt, line " in str(error)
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
