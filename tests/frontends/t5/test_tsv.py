import csv
import io
import json
import os
import re
import tracemalloc
from ast import literal_eval

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mtflms.errors import ConfigError
from mtflms.files import MAX_LINE_CHARACTERS
from mtflms.frontends.t5 import tsv
from mtflms.frontends.t5.tsv_bindings import TsvTask

PAIRS = [("traduire: été", "summer"), ("two, please", "2")]
CLEAN = "traduire: été\tsummer\ntwo, please\t2\n"
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read_back(content, name="data.tsv", **bindings):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tsv.read(folder / name, TsvTask(**bindings))

    return read_back


def bindings_in(error):
    """What a user would paste from an error's fix."""
    return {name: literal_eval(value) for name, value in re.findall(r'"TsvTask\.(\w+)=(.*?)"', error.finding.fix)}


def codes(table):
    return [finding.code for finding in table.findings]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \n\t\n"),
        CLEAN.replace("\n", "\t\t\n"),
        CLEAN.replace("\t", " \t "),
        CLEAN.replace("é", "e\u0301"),
        "Source Text\tTARGET\n" + CLEAN,
        "A title\t\nwith no tab\n\ninput\toutput\n" + CLEAN,
        "label\ttext\nsummer\ttraduire: été\n2\ttwo, please\n",
        "question\tanswer\n" + CLEAN,
        "".join(f"\ufeffinput\ttarget\n{line}\n" for line in CLEAN.splitlines()),
        "\tinput\ttarget\n0\ttraduire: été\tsummer\n1\ttwo, please\t2\n",
        '"traduire: été"\t"summer"\n"two, please"\t"2"\n',
        '"traduire: été"\t"summer"\n"two, please"\t2\n',
        'traduire: été\tsummer\n"two, please"\t2\n',
    ],
)
def test_a_tsv_file_as_people_save_it_reads_like_a_clean_one(read, content):
    assert list(read(content).pairs) == PAIRS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.csv", 'traduire: été,summer\n"two, please",2\n'),
        ("DATA.CSV", 'input, target\r\ntraduire: été, summer\r\n "two, please", 2\r\n'),
        ("data.csv", CLEAN),
        ("data.csv", CLEAN.replace("\t", ";")),
        ("data.csv", "sep=|\n" + CLEAN.replace("\t", "|")),
        ("data.csv", 'Unnamed: 0,text,label\n0,traduire: été,summer\n1,"two, please",2\n'),
        ("data.jsonl", '{"input": "traduire: été", "target": "summer"}\n\n{"target": 2, "input": "two,\\nplease"}'),
        ("data.json", '{"label": "summer", "text": "traduire: \\u00e9té"}\n{"label": 2, "text": "two, please"}\n'),
    ],
)
def test_csv_and_json_lines_need_no_binding(read, name, content):
    assert list(read(content, name).pairs) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("data.tsv", CLEAN.encode("cp1252"), "line 1, is not UTF-8"),
        (
            "data.tsv",
            "input\ttarget\n".encode("utf-16-le") + CLEAN.encode("utf-16-le"),
            "line 1, is not UTF-8 text: it has a zero",
        ),
        ("data.tsv", "fr\ten\n" + CLEAN, "could be a header"),
        ("data.tsv", "French\tEnglish\n" + CLEAN, "could be a header"),
        ("data.tsv", "French sentence\tEnglish (UK):\n" + CLEAN, "could be a header"),
        ("data.tsv", "review\tstars\n" + CLEAN, "could be a header"),
        ("data.tsv", "frage\tantwort\n" + CLEAN, "could be a header"),
        ("data.tsv", "0\t1\n" + CLEAN, "could be a header"),
        ("data.tsv", "Exported on\t3 May\ninput\ttarget\n" + CLEAN, "line 2, .* could be a header below"),
        ("data.tsv", "answer\tquestion\n" + CLEAN, "either could be the input"),
        ("data.tsv", "summary\tarticle\n" + CLEAN, "either could be the input"),
        ("data.tsv", CLEAN.replace("\t", ";"), "line 1, is not separated by tabs"),
        (
            "data.tsv",
            "\tprefix\tinput_text\ttarget_text\n0\tdo\ttraduire: été\tsummer\n1\tdo\ttwo, please\t2\n",
            "4 columns: 1 '', 2 'prefix', 3 'input_text', 4 'target_text'",
        ),
        ("data.csv", 'Frage,Antwort,Nr\ntraduire: été,summer,1\n"two, please",2,2\n', "3 columns.*a guess"),
        ("data.jsonl", "".join(json.dumps({"rating": b, "review": a}) + "\n" for a, b in PAIRS), "either could be"),
        ("data.tsv", "17\ttraduire: été\tsummer\n18\ttwo, please\t2\n", "3 columns"),
        ("data.csv", 'label,id,sentence,note\nsummer,1,traduire: été,\n2,2,"two, please",x\n', "4 columns"),
        ("data.txt", "".join(json.dumps({"input": a, "output": b}) + "\n" for a, b in PAIRS), "not separated"),
        ("data.jsonl", "".join(json.dumps({"t": {"fr": a, "en": b}}) + "\n" for a, b in PAIRS), "'t.fr' and 't.en'"),
        ("data.jsonl", "".join(json.dumps({"ids": [], "prompt": a, "answer": b}) + "\n" for a, b in PAIRS), "3 col"),
    ],
)
def test_what_a_file_leaves_open_is_refused_with_the_bindings_that_settle_it(read, name, content, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        read(content, name)
    assert list(read(content, name, **bindings_in(refusal.value)).pairs) == PAIRS


@pytest.mark.parametrize(
    "content",
    [
        "cat\tKatze\ndog\tHund\nhorse\tPferd\n",
        "Go.\tVa !\nI am cold.\tJ'ai froid.\nWho won?\tQui a gagné ?\n",
        "why\tquestion\nIt rains.\tstatement\nDoes it rain?\tquestion\n",
        "hello\tbonjour\nHow are you?\tÇa va ?\n",
        "0\t1\n1\t2\n2\t3\n",
    ],
)
def test_a_first_row_like_the_others_is_an_example(read, content):
    table = read(content)
    assert (list(table.pairs), codes(table)) == ([tuple(line.split("\t")) for line in content.splitlines()], [])


def test_the_header_can_be_ruled_in_or_out(read):
    assert codes(read("question\tanswer\na\tb\n")) == ["tsv_header"]
    assert list(read("question\tanswer\na\tb\n", header=False).pairs) == [("question", "answer"), ("a", "b")]
    assert list(read("cat\tKatze\ndog\tHund\n", header=True).pairs) == [("dog", "Hund")]


@pytest.mark.parametrize(
    "bindings",
    [
        {"input_column": "de", "target_column": "en"},
        {"input_column": "DE"},
        {"target_column": "en"},
        {"input_column": 2, "target_column": 1, "header": True},
    ],
)
def test_named_columns_are_read_in_the_order_given(read, bindings):
    assert list(read("Exported\ttoday\n" * ("header" not in bindings) + "en\tde\nyes\tja\n", **bindings).pairs) == [
        ("ja", "yes")
    ]


@pytest.mark.parametrize(
    ("content", "is_noted"),
    [('"Hello," she said\tgreeting\n', False), ('5" disk\tsmall\n', False), ('"Hello"\tgreeting\n', True)],
)
def test_quotes_that_belong_to_the_text_stay(read, content, is_noted):
    table = read(content)
    assert (list(table.pairs), codes(table)) == ([tuple(content[:-1].split("\t"))], ["tsv_quotes"] * is_noted)


@pytest.mark.parametrize(
    ("content", "quoted", "literal"),
    [
        ('"open\ta\nshut"\tb\n', [("open a shut", "b")], [('"open', "a"), ('shut"', "b")]),
        ('"a ""b"""\tc\n5" disk\td\n', [('a "b"', "c"), ('5" disk', "d")], [('"a ""b"""', "c"), ('5" disk', "d")]),
    ],
)
def test_quotes_that_read_two_ways_are_refused(read, content, quoted, literal):
    with pytest.raises(ConfigError, match=r"ambiguous: .*line 1 .*TsvTask\.quoted=False"):
        read(content)
    assert list(read(content, quoted=True).pairs) == quoted
    assert list(read(content, quoted=False).pairs) == literal


def test_a_huge_cell_changes_no_other_row(read):
    huge = 'a "word", ' * 30_000 + "end"
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows([('He said "hi"', "x"), (huge, "y")])
    assert list(read(text.getvalue()).pairs) == [('He said "hi"', "x"), (huge, "y")]


def test_a_quote_that_never_closes_stops_at_the_limit(read):
    with pytest.raises(ConfigError, match="line 2, starts a cell with a quote"):
        read('a,b\nc,"d\n' + ("e" * 99_999 + "\n") * (MAX_LINE_CHARACTERS // 99_999 + 1), "data.csv", delimiter=",")


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("data.tsv", '"{0}, ""{0}"""\tb\n'),
        ("data.csv", "{0} {0},b\n"),
        ("data.jsonl", '{{"text":"{0} {0}","label":1}}\n'),
    ],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, line):
    def peak_bytes(rows):
        (tmp_path / name).write_text(line.format("word " * 200) * rows)
        tracemalloc.start()
        try:
            assert sum(1 for _ in tsv.read(tmp_path / name).pairs) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(4000) < 1.5 * peak_bytes(1000)


def test_an_empty_cell_is_kept_and_pointed_out(read):
    table = read("a\tb\n\nc\t\n")
    assert list(table.pairs) == [("a", "b"), ("c", "")]
    assert "1 line(s) with an empty input or target, first line 3" in table.findings[0].message


def test_json_values_read_as_they_are_spelled(read):
    lines = "".join(f'{{"text": "a", "label": {value}}}\n' for value in ("1.50", "0", "false", "null", "NaN"))
    assert [target for _, target in read(lines, "data.jsonl").pairs] == ["1.50", "0", "false", "", ""]


def test_a_table_describes_itself(read):
    assert read("label,text\nyes,été\nno,hiver\n", "data.csv").describe().split("/")[-1].splitlines() == [
        "data.csv has 2 examples (separated by commas, with a header; input 'text', target 'label'). The first:",
        "  input:  'été'",
        "  target: 'yes'",
    ]


@pytest.mark.parametrize(
    ("name", "content", "bindings", "cause"),
    [
        ("data.tsv", "", {}, "has no examples"),
        ("data.csv", ",text\n0,a\n1,b\n", {}, "no two columns"),
        ("data.csv", "sentiment,review\n1,good\n0,bad\n", {"header": True}, "'review' and 'sentiment', and either"),
        ("data.json", '{"text": {"0": "a", "1": "b"}, "label": {"0": 1, "1": 0}}', {}, "a whole table in one object"),
        ("data.tsv", "input\ttarget\n", {}, "has no examples"),
        ("data.tsv", "a\t\nb\t\n", {}, "has no target on any line"),
        ("data.tsv", "a\tb\n\nc\n", {}, "line 3, is not separated by tabs"),
        ("data.tsv", "a\tb\nc\td\te\n", {}, "line 2, has 3 columns"),
        ("data.tsv", b"PK\x03\x04\x00\x00\x08", {}, "zero byte"),
        ("data.tsv", CLEAN.encode() * 2 + b"dog\x92s\tx\n", {}, "line 5, is not UTF-8"),
        ("data.tsv", "src\ttgt\na\tb\n", {"input_column": "source"}, "has the columns 1 'src', 2 'tgt'"),
        ("data.tsv", "a\tb\n", {"input_column": 3}, "has the columns 1 'a', 2 'b'"),
        ("data.tsv", "x\tx\ty\na\tb\tc\n", {"input_column": "x", "target_column": "y"}, "has 2 of that name"),
        ("data.tsv", "x\ty\na\tb\n", {"input_column": "x", "target_column": 1}, "both name column 'x'"),
        ("data.csv", "x,y,z\na,b,\nc, d,e,\n", {"input_column": "x", "target_column": "y"}, "line 3, has 4 columns"),
        ("data.csv", "x,y,z\na,b,c\nd,e\n", {"input_column": "x", "target_column": "y"}, "line 3, has 2 columns"),
        ("data.csv", 'a,b\n"c,d\ne,f\n', {}, "line 2, starts a cell with a quote"),
        ("data.csv", "a, b;c\nd, e;f\n", {}, "by commas or by semicolons"),
        ("data.xlsx", "", {}, "not plain text"),
        ("data.jsonl", "", {}, "has no examples"),
        ("data.json", '[{"input": "a", "target": "b"}]', {}, "line 1, is not a JSON object"),
        ("data.jsonl", '{"input": "a", "target": "b"}\n{"input": "a"', {}, "line 2, is not JSON"),
        ("data.jsonl", '{"input": "a", "target": "b"}\n{"input": "a"}', {}, "line 2, has no field 'target'"),
        ("data.jsonl", '{"input": "a", "target": ["b"]}', {}, "line 1, has a list"),
        ("data.jsonl", '{"input": "a", "target": "\\ud83d"}', {}, "line 1, has half of a surrogate"),
        ("data.jsonl", '{"text": "a"}', {}, "no two columns"),
        pytest.param("data.jsonl", '{"a":' * 200_000, {}, "nested too deeply", id="deep"),
    ],
)
def test_a_wrong_file_is_named_with_the_line_and_the_cause(read, name, content, bindings, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        read(content, name, **bindings)
    assert name in refusal.value.finding.message


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="is a pipe"):
        tsv.read(tmp_path / "pipe")


@pytest.mark.parametrize(
    "binding",
    [
        {"input_column": 0},
        {"target_column": ["a"]},
        {"header": "yes"},
        {"format": "xlsx"},
        {"delimiter": "tab"},
        {"encoding": "ansi-ish"},
        {"encoding": 1252},
    ],
)
def test_a_wrong_binding_is_named(binding):
    with pytest.raises(ConfigError, match=rf"TsvTask\.{next(iter(binding))} is "):
        TsvTask(**binding)


def squeezed(cell):
    return re.sub(r"[\t\n]+", " ", cell).strip()


cells = st.text('abé1 ",;|\\\t\n', min_size=1, max_size=8).filter(squeezed)
rows_of_three = st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=4)


@SEEDED
@given(
    rows_of_three,
    st.permutations(["src", "tgt", "note"]),
    st.sampled_from([("data.tsv", "\t"), ("data.csv", ","), ("data.csv", ";")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_csv_library_writes_reads_back_or_asks(read, rows, names, kind, quoting, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=kind[1], quoting=quoting).writerows([names, *rows])
    content, bindings = text.getvalue().encode(encoding), {"input_column": "src", "target_column": "tgt"}
    try:
        table = read(content, kind[0], **bindings)
    except ConfigError as error:
        assert re.search("is ambiguous|could be separated", str(error))
        table = read(content, kind[0], quoted=True, delimiter=kind[1], **bindings)
    assert list(table.pairs) == [tuple(squeezed(row[names.index(n)]) for n in ("src", "tgt")) for row in rows]


@SEEDED
@given(rows_of_three, st.booleans())
def test_what_a_json_library_writes_reads_back(read, rows, is_ascii):
    lines = (json.dumps({"z": a, "y": {"x": b}, "w": [c]}, ensure_ascii=is_ascii) for a, b, c in rows)
    table = read("\n".join(lines), "data.jsonl", input_column="z", target_column="y.x")
    assert list(table.pairs) == [(squeezed(a), squeezed(b)) for a, b, _ in rows]


@SEEDED
@given(rows_of_three)
def test_lines_joined_with_tabs_are_never_changed_in_silence(read, rows):
    pairs = [(squeezed(a), squeezed(b)) for a, b, _ in rows]
    assume(any(cell[0] not in '"1' for pair in pairs for cell in pair))  # Else it is just what a CSV library writes.
    assume('""' not in "".join(cell for pair in pairs for cell in pair))
    content = "".join(f"{a}\t{b}\n" for a, b in pairs)
    assert list(read(content, header=False, quoted=False).pairs) == pairs
    try:
        table = read(content, header=False)
    except ConfigError as error:
        assert "TsvTask.quoted=False" in str(error)
    else:
        assert list(table.pairs) == pairs or "tsv_quotes" in codes(table)


@SEEDED
@given(
    st.lists(st.sampled_from([*'a",;\t\n\r {}:', "input", "label", '"text"']), max_size=30).map("".join)
    | st.binary(max_size=30),
    st.sampled_from(["data.tsv", "data.csv", "data.jsonl"]),
    st.sampled_from([{}, {"header": True}, {"input_column": "input"}, {"input_column": 2, "target_column": 1}]),
)
def test_any_bytes_give_clean_pairs_or_an_error(read, content, name, bindings):
    try:
        table = read(content, name, **bindings)
    except ConfigError as error:
        assert name in str(error)
    else:
        assert len(list(table.pairs)) == len(table.pairs)
        assert not re.search("[\t\r\n]", "".join(cell for pair in table.pairs for cell in pair))
