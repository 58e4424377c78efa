import bz2
import gzip
import io
import lzma
import random
import textwrap
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.doctor import logtext, view
from mtflms.doctor.logs import diagnose_end_of_run, diagnose_stream, diagnose_text
from mtflms.doctor.rules import RULES
from mtflms.errors import ConfigError
from tests.doctor import examples as logs
from tests.doctor.examples import EXAMPLES, GPU, answer_of

PREFIXES = (
    "I0108 16:43:30.912345 140213 utils.py:88] ",
    "E0000 00:00:1700000000.123456    4410 cuda_dnn.cc:8310] ",
    "2024-01-08 16:43:31.941356: W tensorflow/core/gpu_device.cc:44] ",
    "[1,1]<stderr>:",
    "(pid=88) ",
    "\x1b[2m\x1b[36m(Trainer pid=88, ip=10.0.0.2)\x1b[0m ",
    "web_1  | ",
    "2024-01-08T16:43:31.941356Z ",
    "> ",
)
FILLER = "INFO:tensorflow:Calling model_fn, with nothing to say about it.\n"


def read(data):
    return diagnose_stream(io.BytesIO(data))


def each_line(change):
    return lambda log: "".join(change(line) + "\n" for line in log.splitlines())


def fold(width):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


DISGUISES = {
    **{prefix: each_line(prefix.__add__) for prefix in PREFIXES},
    "wrapped": each_line(lambda line: textwrap.fill(line, 50)),
    "folded": fold(61),
    "folded, then prefixed": lambda log: each_line("[1,1]<stderr>:".__add__)(fold(61)(log)),
    "coloured": each_line(lambda line: "\x1b[1;31m" + line.replace(" ", "\x1b[0m \x1b[33m") + "\x1b[0m"),
    "colour spelled out": each_line(lambda line: "^[[31m" + line.replace(" ", "^[[0m ")),
    "twice": lambda log: log + "\n" + log,
    "CRLF": lambda log: log.replace("\n", "\r\n"),
    "CR": lambda log: log.replace("\n", "\r"),
    "curly quotes": lambda log: log.replace("'", "\u2019"),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguise_changes_no_answer(disguise):
    wrong = [
        (name, log) for name, answer, log in EXAMPLES if answer_of(diagnose_text(DISGUISES[disguise](log))) != answer
    ]
    assert not wrong


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_encodings_and_compression_change_nothing(encoding, pack):
    log = "caf\xe9 " + logs.SKIPPED + logs.COLOCATED + "Killed\n"
    assert read(pack(f"\ufeff{log}".encode(encoding))) == diagnose_text(log)


def test_a_bad_byte_is_replaced_and_spoils_nothing_else():
    (cause,) = read("caf\xe9 \u65e5\u672c ".encode() + b"\xe9 Dst tensor is not initialized").root_causes
    assert cause.evidence == ("line 1: caf\xe9 \u65e5\u672c \ufffd Dst tensor is not initialized",)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(3, 90), st.sampled_from(PREFIXES), st.integers(300, 20000), st.integers(0, 400))
def test_a_phrase_is_found_on_its_line_wherever_lines_and_blocks_break(width, prefix, block_bytes, lines_before):
    log = FILLER * lines_before + fold(width)("Dst tensor is not initialized") + FILLER * 200
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logtext, "BLOCK_BYTES", block_bytes)
        (cause,) = diagnose_text(each_line(prefix.__add__)(log)).root_causes
    (quote,) = cause.evidence
    assert quote.replace(" ", "") == f"line{lines_before + 1}:Dsttensorisnotinitialized"


PIECES = [sign.phrase.encode() for rule in RULES for sign in rule.signs] + [b"\x1b]0;", b"\x1b[2J", b"\n", b"{0}"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.binary(max_size=6) | st.sampled_from(PIECES) | st.text(max_size=4).map(str.encode), max_size=12))
def test_any_bytes_get_a_printable_answer_or_a_clear_refusal(pieces):
    try:
        diagnosis = read(b"".join(pieces))
    except ConfigError as error:
        assert error.finding.fix
    else:
        assert view.render(diagnosis).replace("\n", "").isprintable()


def test_escapes_are_never_replayed():
    diagnosis = diagnose_text(
        FILLER * 9 + "\x1b]0;title\x07\x1b[2J\x9b1A\u202eDst tensor is \x1bcnot initialized\x08\x1b"
    )
    assert diagnosis.findings[0].evidence == ("line 10: 1A Dst tensor is not initialized",)


def test_one_fault_among_many_lookalikes_is_found():
    log = GPU + logs.RETRY * 500 + logs.FULL + " (rounded to 9)\n" + logs.RETRY * 500
    assert diagnose_text(log).root_causes[0].evidence[0].startswith("line 502:")


def test_memory_does_not_grow_with_the_log():
    stream = io.BytesIO((GPU + (FILLER * 50 + logs.RETRY) * 3000 + logs.oom()).encode())
    tracemalloc.start()
    diagnosis = diagnose_stream(stream)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert diagnosis.root_causes[0].evidence[0].startswith("line 153002:")
    assert peak_bytes < stream.tell() / 2


def test_a_huge_line_is_read_and_quoted_briefly():
    (cause,) = diagnose_text("x" * 3_000_000 + logs.oom().strip() + "y" * 3_000_000).root_causes
    assert "OOM when allocating" in cause.evidence[0]
    assert len(cause.evidence[0]) < 400


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(logtext, "MAX_LINE_BYTES", 1 << 20)
    with pytest.raises(ConfigError, match=r"longer than the limit of 1\.00 MiB"):
        read(b"x" * (2 << 20))


@pytest.mark.parametrize("data", [random.Random(0).randbytes(5000), bytes(5000), b"\x7fELF\2\1\1\0\0\0\3\0>\0\1\0"])
def test_a_binary_file_is_refused(data):
    with pytest.raises(ConfigError, match="binary file"):
        read(data)


def test_zero_bytes_left_by_a_crash_do_no_harm():
    assert answer_of(read(logs.oom().encode() + bytes(4096))) == "device_oom"


@pytest.mark.parametrize("data", [b"", b" \r\n", b"\xef\xbb\xbf", b"\xff\xfe", gzip.compress(b"", mtime=0)])
def test_an_empty_log_is_undetermined(data):
    diagnosis = read(data)
    assert (diagnosis.verdict, diagnosis.findings[0].message) == ("undetermined", "The log is empty.")


def test_a_compressed_log_that_breaks_off_is_read_up_to_the_break():
    packed = gzip.compress((logs.oom() + "".join(f"step {step**3}\n" for step in range(3000))).encode())
    assert [finding.code for finding in read(packed[: len(packed) // 2]).findings] == ["device_oom", "incomplete_log"]
    with pytest.raises(ConfigError, match="cannot be unpacked"):
        read(packed[:8])


def test_the_end_of_a_run_leaves_out_earlier_runs_and_keeps_line_numbers(tmp_path):
    log = tmp_path / "run.log"
    log.write_text(logs.STALE + logs.oom())
    (cause,) = diagnose_end_of_run(log, skip_bytes=len(logs.STALE)).root_causes
    assert cause.evidence[0].startswith("line 2: OOM")
