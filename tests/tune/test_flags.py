"""Cards, models and flags, all of which are checked before TensorFlow is imported."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.cli.main import main
from mtflms.errors import ConfigError
from mtflms.planner.program import Work
from mtflms.tune import machine, models
from mtflms.units import MIB


@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("a100-40g", "A100 SXM4 40 GB"),
        ("A100 40GB", "A100 SXM4 40 GB"),
        ("NVIDIA GeForce GTX 1080 Ti", "GeForce GTX 1080 Ti"),
        ("3090", "GeForce RTX 3090"),
        ("Tesla T4", "Tesla T4"),
        ("a10", "A10"),
    ],
)
def test_a_card_is_found_as_people_spell_it(text, title):
    assert machine.described(text).title == title


@pytest.mark.parametrize(
    ("text", "size"), [("12GiB", 12 << 30), ("12 GB", 12 * 10**9), ("12g", 12 << 30), ("12288MiB", 12 << 30)]
)
def test_a_size_is_all_tensorflows(text, size):
    assert machine.described(text).card_bytes == size


def test_every_card_has_a_source_for_each_figure_and_plausible_costs():
    sources = json.loads(Path(machine.__file__).with_name("cards.json").read_text())["sources"]
    for name, card in machine.catalogue().items():
        assert card["source"].keys() == {"memory", "tflops", "host", "peer"}
        assert set(card["source"].values()) <= sources.keys()
        described = machine.described(name)
        assert 1000 * MIB < card["memory_gib"] * 2**30 - described.card_bytes < 3000 * MIB
        seconds = {dtype: costs.roofline.seconds(Work("matmul", 1e12)) for dtype, costs in described.costs.items()}
        assert (
            1 / max(card["tflops"].values()) < seconds["float16"] <= seconds["float32"] < 2 / card["tflops"]["float32"]
        )


def test_only_a_card_with_bfloat16_is_faster_in_it():
    old, new = (machine.described(name).costs for name in ("v100-16g", "a100-40g"))
    assert old["bfloat16"] == old["float32"] != old["float16"]
    assert new["bfloat16"] == new["float16"] != new["float32"]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("T5-3B", "t5-3b"),
        ("google/t5-v1_1-xl", "t5-v1.1-xl"),
        ("bert-large-uncased", "bert-large"),
        ("google/mt5-base", "mt5-base"),
        ("google/byt5-small", "byt5-small"),
        ("google/t5-xl-lm-adapt", "t5-xl-lm-adapt"),
        ("flan t5 xxl", "flan-t5-xxl"),
    ],
)
def test_a_model_is_found_as_the_hub_spells_it(text, name):
    assert models.canonical(text) == name


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(max_size=30) | st.from_regex(r"(t5|[av]100|\d+)[- _]?\d{0,3}[a-zA-Z]{0,3}", fullmatch=True))
def test_any_text_is_a_card_or_a_model_or_a_plain_error(text):
    for parse, holds in ((machine.described, lambda m: m.card_bytes >= MIB), (models.canonical, models.names().count)):
        try:
            assert holds(parse(text))
        except ConfigError as error:
            assert error.finding.fix


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("plan", "no model"),
        ("plan --model t5-base t5 --gin_file=a.gin", "both"),
        ("plan --model t5-bse", "--model t5-base"),
        ("plan --model t5-base --card v100", "v100-16g or v100-32g"),
        ("plan --model t5-base --card 16", "--card 16GiB"),
        ("plan t5-base --card t4", "--model t5-base"),
        ("plan --model t5-base --host 64", "--host 64GiB"),
        ("plan --model t5-base --link 12", "--link 12GB/s"),
        ("plan --model t5-base --batch 0", "whole number"),
        ("plan --model t5-base --length 1,2,3", "whole number"),
        ("plan --model t5-base --cards 65", "1 to 64"),
        ("plan --model t5-base --html .", "no file can be written"),
        ("plan --model t5 --card t4", "not a model's name"),
        ("plan --card t4 run missing.py", "missing.py"),
        ("tune --model t5-base --max-slowdown 0.5", "1 or more"),
        ("tune --model t5-base --max-slowdown nan", "1 or more"),
        ("tune --model t5-base --goal batch --batch 8", "Drop --batch"),
        ("tune --model t5-base --out /dev/null/tuned.gin", "no file can be written"),
    ],
)
def test_bad_input_is_named_with_its_cure(words, said, capsys):
    assert main(words.split()) == 2
    assert said in capsys.readouterr().err


def test_a_commands_flag_before_its_name_is_sent_after_it(capsys):
    assert main(["--card", "t4", "plan", "--model", "t5-tiny"]) == 2
    assert "go after its name" in capsys.readouterr().err
