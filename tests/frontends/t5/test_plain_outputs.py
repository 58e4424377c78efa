import pytest

from mtflms.frontends.t5 import plain_outputs


@pytest.mark.parametrize(("stock", "plain"), [("out.txt-20", "out.20.txt"), ("o-1-20", "o-1.20.txt"), ("in", "in.txt")])
def test_each_prediction_is_one_line_of_text_and_stock_gets_them_as_they_are(tmp_path, stock, plain):
    lines, seen = ["schön".encode(), b"", "a\r\nb\u2028c".encode(), b"\xff"], {}
    plain_outputs.write_both(lambda items, name: seen.update({name: items}), iter(lines), str(tmp_path / stock))
    assert seen == {str(tmp_path / stock): lines}
    assert (tmp_path / plain).read_bytes().decode() == "schön\n\na b c\n\ufffd\n"


def test_a_file_that_is_text_already_gets_no_second_one(tmp_path):
    plain_outputs.write_both(lambda items, name: None, ["0.5"], str(tmp_path / "s.scores"))
    assert not list(tmp_path.iterdir())
