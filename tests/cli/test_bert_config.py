import json
from pathlib import Path

import pytest

from mtflms.errors import ConfigError
from mtflms.launcher.bert_config import cleaned

TEXT = '{\r\n  "name": "café",\r\n  "hidden_size": 32\r\n}\r\n\r\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("joined", [True, False])
def test_the_program_gets_plain_utf_8(tmp_path, encoding, joined):
    (path := tmp_path / "bert_config.json").write_bytes(TEXT.encode(encoding))
    args = [f"--bert_config_file={path}"] if joined else ["--bert_config_file", str(path)]
    with cleaned(args) as words:
        given = Path(words[-1].removeprefix("--bert_config_file="))
        assert json.loads(given.read_text(encoding="utf-8")) == {"name": "café", "hidden_size": 32}
        assert (words == args) == (encoding == "utf-8")


@pytest.mark.parametrize(("data", "line"), [(b"", 1), (b'{\n"a": 1,\n}', 3), (TEXT.encode("cp1252"), 2)])
def test_what_is_not_json_is_named_with_its_line(tmp_path, data, line):
    (path := tmp_path / "c.json").write_bytes(data)
    with pytest.raises(ConfigError, match=f"c.json, line {line}"), cleaned([f"--bert_config_file={path}"]):
        pass
