import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.errors import ConfigError
from mtflms.integrations.t5 import tsv

PAIRS = [("traduire: été", "summer"), ("two, please", "2")]
CLEAN = "traduire: été\tsummer\ntwo, please\t2\n"


def read(folder, content, **options):
    path = folder / "data.tsv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return tsv.read(path, **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \n\t\n"),
        CLEAN.replace("\n", "\t\t\n"),
        CLEAN.replace("\t", " \t "),
        CLEAN.replace("é", "e\u0301"),
        "Source Text\tTARGET\n" + CLEAN,
        "A title\t\n\ninput\toutput\n" + CLEAN,
        "label\ttext\nsummer\ttraduire: été\n2\ttwo, please\n",
        '"traduire: été"\t"summer"\n"two, please"\t"2"\n',
        'traduire: été\tsummer\n"two, please"\t2\n',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert read(tmp_path, content).pairs == PAIRS


@pytest.mark.parametrize(
    "content", ['"Hello," she said\tgreeting\n', '"Hello"\tgreeting\n', '5" disk\tsmall\n', '"open\ta\nshut"\tb\n']
)
def test_quotes_that_belong_to_the_text_stay(tmp_path, content):
    assert read(tmp_path, content).as_text() == content


def test_a_spreadsheets_cell_may_hold_quotes_and_line_breaks(tmp_path):
    assert read(tmp_path, '"say ""hi""\nnow"\thi\n').pairs == [('say "hi" now', "hi")]


def test_an_empty_cell_is_kept_and_pointed_out(tmp_path):
    assert read(tmp_path, "a\tb\n\nc\t\n") == tsv.Table([("a", "b"), ("c", "")], None, (3,))


def test_the_guess_at_a_header_can_be_overruled(tmp_path):
    assert read(tmp_path, "question\tanswer\na\tb\n", header=False).pairs == [("question", "answer"), ("a", "b")]
    assert read(tmp_path, "fr\ten\na\tb\n", header=True) == tsv.Table([("a", "b")], ("fr", "en"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no examples"),
        ("input\ttarget\n", "has no examples"),
        ("a\t\nb\t\n", "has no target on any line"),
        ("a;b\n", r"line 1 has no tab \(is it separated by semicolons"),
        ("a\tb\n\nc\n", "line 3 has no tab"),
        ("a\tb\nc\td\te\n", "line 2 has 3 columns"),
        (b"PK\x03\x04\x00\x00\x08", "not a text file"),
    ],
)
def test_a_wrong_file_is_named_with_the_line_and_the_cause(tmp_path, content, cause):
    with pytest.raises(ConfigError, match=f"data.tsv.*{cause}"):
        read(tmp_path, content)


cells = st.text('abé ",;\\', min_size=1, max_size=8).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_csv_library_writes_reads_back(tmp_path_factory, pairs, quoting, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter="\t", quoting=quoting).writerows(pairs)
    assert read(tmp_path_factory.getbasetemp(), text.getvalue().encode(encoding)).pairs == pairs


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text('a"\t\n\r ', max_size=30).map(str.encode) | st.binary(max_size=30))
def test_any_bytes_give_two_clean_columns_or_an_error(tmp_path_factory, content):
    try:
        table = read(tmp_path_factory.getbasetemp(), content)
    except ConfigError as error:
        assert "data.tsv" in str(error)
    else:
        assert [line.count("\t") for line in table.as_text().split("\n")[:-1]] == [1] * len(table.pairs)
