"""No view of a report holds a secret, whoever made the report. Every secret here is made up."""

import dataclasses
import json

import pytest

from mtflms.errors import ConfigError
from mtflms.findings import Finding
from mtflms.redaction import MASK
from mtflms.report import document, html, store, terminal
from tests.report import samples

COMMAND = ("mtflms", "run", "a.py", "--hf_token=MADEUP1", "--password", "MADEUP2", "--gin_param=WORD='MADEUP3'")
COMMAND += ("--db=postgres://user:MADEUP4@db/x", "--tokens_per_batch=4096")
GIN = "WORD = 'MADEUP3'\ndb.password = %WORD\ndb.options = \\\n    {'api_key': 'MADEUP5',\n     'pad_token': 'pad1'}\n"
UNNAMED = "refused MADEUP2, MADEUP3, MADEUP4 and MADEUP5"


def texts_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_no_file_holds_a_secret_and_the_rest_is_readable(tmp_path):
    card = samples.card()
    card = dataclasses.replace(
        card,
        tensors=(dataclasses.replace(card.tensors[0], name="MADEUP1/token:0", layer="MADEUP1"),),
        spans=(dataclasses.replace(card.spans[0], name="read/hf_" + "MADEUP" * 6),),
    )
    findings = (Finding("error", "fatal", UNNAMED, UNNAMED, (UNNAMED,)),)
    store.write(samples.healthy(command=COMMAND, gin_config=GIN, findings=findings, devices=(card,)), tmp_path)
    texts = texts_in(tmp_path)
    assert {name: text.count("MADEUP") for name, text in texts.items()} == dict.fromkeys(texts, 0)
    assert len(texts) == 3
    for name in ("report.json", "report.html"):
        assert all(word in texts[name] for word in ("--tokens_per_batch=4096", "pad1", "@db/x", "/token:0"))


def test_a_report_of_an_earlier_release_opens_without_its_secrets(tmp_path):
    old = document.to_plain(samples.failed()) | {"command": COMMAND, "gin_config": GIN}
    old["findings"][0]["evidence"] = [UNNAMED]
    (tmp_path / "report.json").write_text(json.dumps(old))
    report = store.read(tmp_path / "report.json")
    assert report.command[3:6] == (f"--hf_token={MASK}", "--password", MASK)
    assert "MADEUP" not in repr(report)
    assert "MADEUP" not in html.render(document.from_plain(json.loads(json.dumps(old))))


def test_the_terminal_and_an_error_hold_none(capsys):
    terminal.print_findings([Finding("a", "warning", "--token MADEUP1", "a://b:MADEUP2@c", ("secret='MADEUP3'",))])
    assert capsys.readouterr().err.count(MASK) == 3
    with pytest.raises(ConfigError) as stop:
        raise ConfigError("Cannot read https://a/b?sig=MADEUP4 now.", "--password=MADEUP5")
    assert "MADEUP" not in str(stop.value) + repr(stop.value)
