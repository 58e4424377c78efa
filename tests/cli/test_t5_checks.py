"""What `mtflms t5` settles or refuses before it builds a model."""

import re
import shutil

import pytest

from mtflms.cli import demo_task
from mtflms.gin_support.gin_files import PRESETS
from tests import processes
from tests.cli.t5_runs import TINY, params, run_all

# The traits of a config that was released with a TPU's checkpoint.
RELEASED = """\
import t5.data.sentencepiece_vocabulary
import t5.models.mesh_transformer
tokens = 65536
MIXTURE_NAME = 'all_mix'
# Parameters for run:
run.batch_size = ('tokens_per_batch', %tokens)
run.mesh_shape = @mesh_tensorflow.transformer.utils.tpu_mesh_shape()
run.vocabulary = @t5.data.sentencepiece_vocabulary.SentencePieceVocabulary()
run.a_parameter_that_went = 3
a_configurable_that_went.size = 2
train_model.train_steps = 5
get_variable_dtype.activation_dtype = 'bfloat16'
pack_dataset.use_custom_ops = True
tpu_mesh_shape.model_parallelism = 8
tpu_mesh_shape.tpu_topology = '8x8'
"""
PAST_RUN = "run.mesh_shape = '{}'\nrun.mesh_devices = {}\n"
BOTH = ["gpu:0", "gpu:1"]
PRESET_NAMES = sorted(str(path.relative_to(PRESETS)) for path in PRESETS.rglob("*.gin"))
INPUT_FILES = params("input_filename='train.tsv'", "output_filename='out'")

MESHES = {
    "default": ([], ["batch:2", BOTH]),
    "odd_batch": (params("utils.run.batch_size=3"), ["model:2", BOTH]),
    "only_shape": (params("utils.run.mesh_shape='model:2'"), ["model:2", BOTH]),
    "only_devices": (params("utils.run.mesh_devices=['gpu:1','gpu:0']"), ["batch:2", BOTH[::-1]]),
    "one_device": (params("utils.run.mesh_devices=['/device:GPU:1']"), ["", ["/device:GPU:1"]]),
    "blank_devices": (params("utils.run.mesh_shape='model:2'", "utils.run.mesh_devices=['','']"), ["model:2", BOTH]),
    "model_ways": (params("tpu_mesh_shape.model_parallelism=2"), ["model:2", BOTH]),
    "past_mesh_fits": (["--gin_file=two/operative_config.gin"], ["model:2", BOTH]),
    "past_mesh_too_large": (["--gin_file=four/operative_config.gin"], ["batch:2", BOTH]),
    "model_api": (["--use_model_api", "--mode=train", "--mixture_or_task=tsv", "--batch_size=2"], ["batch:2", BOTH]),
}
MISPLACED = {
    "third_card": (params("utils.run.mesh_devices=['gpu:2']"), "mesh_device_missing"),
    "torch_name": (params("utils.run.mesh_devices=['cuda:0']"), "mesh_device_missing"),
    "shared": (params("run.mesh_shape='model:2'", "run.mesh_devices=['gpu:0','gpu:0']"), "mesh_devices_shared"),
    "tpu_by_hand": (params("tpu_mesh_shape.tpu_topology='v3-8'"), "mesh_mismatch"),
    "tpu_grid": (params("tpu_mesh_shape.tpu_topology='2x2'"), "mesh_mismatch"),
    "lengths": (params("run.mesh_shape='model:2'", "run.mesh_devices=['gpu:0']"), "mesh_mismatch"),
    "uneven_heads": (params("run.mesh_shape='model:2'", "num_heads=3"), "mesh_mismatch"),
    "unused_axis": (params("run.mesh_shape='data:2'"), "mesh_mismatch"),
    "on_cpu": (params("run.mesh_devices=['cpu:0']"), "op_on_cpu"),
    "model_api_card": ([*MESHES["model_api"][0], *params("run.mesh_devices=['gpu:5']")], "mesh_device_missing"),
}
BAD_INPUT = {
    "budget": (params("SwapConfig.budget=12 gibberish"), "'12 gibberish'"),
    "fallback": (params("PlacementConfig.on_fallback=maybe"), "'maybe'"),
    "parameter": (params("SwapConfig.budgte='1GiB'"), "SwapConfig.budget="),
    "configurable": (params("SwapConfg.budget='1GiB'"), "SwapConfig.budget="),
    "unquoted": (params("utils.run.mesh_devices=[gpu:0]"), "['gpu:0']"),
    "macro": (params("batch_size=2"), "utils.run.batch_size=2"),
    "gin_file": (["--gin_file=tvs.gin"], "--gin_file=tsv.gin"),
    "flag": (["--gin_fiel=x"], "gin_fiel"),
    "stray_word": (["--gin_param=SwapConfig.budget=12", "GB"], "'GB'"),
    "module": (["--module_import=tasks/mine.py"], "--module_import=tasks.mine"),
    "mode": (params("utils.run.mode='predict'"), "'infer'"),
    "mode_flag": (["--mode=train"], "--use_model_api"),
    "no_checkpoint": (["--gin_file=predict.gin", *INPUT_FILES], "holds no checkpoint"),
    "init_checkpoint": (params("utils.run.init_checkpoint='nowhere/model.ckpt-1'"), "nowhere/model.ckpt-1"),
    "tsv_missing": (params("TsvTask.train=absent.tsv"), "absent.tsv"),
    "tsv_commas": (params("TsvTask.train=commas.tsv"), "commas.tsv, line 1"),
    "tsv_encoding": (params("TsvTask.train=legacy.tsv"), "TsvTask.encoding='windows-1252'"),
    "tsv_columns": (params("TsvTask.train=pandas.csv"), "TsvTask.input_column='input_text'"),
    "not_a_vocabulary": (params("SentencePiece.model_file=train.tsv"), "not a SentencePiece model"),
    "no_vocabulary": (params("SentencePiece.model_file=None"), "SentencePiece.model_file="),
    "tokens": (params("utils.run.batch_size=('tokens_per_batch', 70)"), "('tokens_per_batch', 64)"),
    "steps": (params("utils.run.train_steps=1e3"), "train_steps=1000"),
    "shape": (params("utils.run.mesh_shape='model'"), "'model'"),
    "dir_is_a_file": (["--model_dir=train.tsv"], "cannot be made a folder"),
}
OTHERS = {
    "released": ["--gin_file=released/operative_config.gin", *TINY],
    "vocabulary_beside": [*TINY, *params("SentencePiece.model_file=None")],
    "per_replica": [*TINY, *params("utils.run.batch_size=('sequences_per_replica', 3)")],
    "bfloat16": [*TINY, *params("utils.get_variable_dtype.activation_dtype='bfloat16'")],
    "t5s_bfloat16": [*TINY, "--gin_file=beam_search.gin"],
    "stray_macro": [*TINY, *params("d_modle=8")],
    "warn": [*TINY, *params("run.mesh_devices=['gpu:2']", "PlacementConfig.on_fallback=warn")],
    "verbose": [*TINY, "--verbose"],
    "stock_tsv": [
        *TINY[:1],
        *TINY[4:],
        *params("run.train_dataset_fn=@tsv_dataset_fn", "tsv_dataset_fn.filename='windows.tsv'"),
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    demo_task.write(folder, examples=50)
    (folder / "commas.tsv").write_text("one,1\n")
    (folder / "windows.tsv").write_bytes("input\ttarget\r\none\t1\r\n\r\n".encode("utf-16"))
    (folder / "legacy.tsv").write_bytes("one\t1\nzéro\t0\n".encode("cp1252"))
    (folder / "pandas.csv").write_text(',prefix,input_text,target_text\n0,say,"one, two",1 2\n')
    configs = {
        "released": RELEASED,
        "two": PAST_RUN.format("model:2", BOTH),
        "four": PAST_RUN.format("batch:4", [f"gpu:{n}" for n in range(4)]),
    }
    for name, text in configs.items():
        (folder / name).mkdir()
        (folder / name / "operative_config.gin").write_text(text)
    (folder / "vocabulary_beside").mkdir()
    shutil.copy(folder / "spiece.model", folder / "vocabulary_beside")
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    commands = {name: [*TINY, *case[0]] for name, case in (MESHES | MISPLACED | BAD_INPUT).items()}
    for name in PRESET_NAMES:
        back_to_training = params("run.mode='train'", "run.dataset_split='train'")
        commands[name] = [*TINY, f"--gin_file={name}", *back_to_training, *INPUT_FILES * (name == "predict.gin")]
    commands["masked"] = [*TINY, *params("hf_token='MADEUP123'")]
    return run_all(folder, "200MiB,200MiB", until_model=commands | OTHERS)


def test_t5s_record_of_the_command_holds_no_secret(runs, folder):
    recorded = (folder / "masked" / "commands" / "command").read_text()
    assert "hf_token" in recorded
    assert "MADEUP123" not in recorded + runs["masked"]["stderr"]


def complaints(run):
    """All that a run printed besides its table's first example."""
    return re.sub(r"mtflms: \S+ has \d+ examples.*\n  input: .*\n  target: .*\n", "", run["stderr"])


@pytest.mark.parametrize("name", MESHES)
def test_the_mesh_defaults_to_the_cards(runs, name):
    assert runs[name].get("mesh") == MESHES[name][1], runs[name]["stderr"]
    assert (complaints(runs[name]) == "") == (name != "past_mesh_too_large")


@pytest.mark.parametrize("name", MISPLACED)
def test_a_wrong_mesh_exits_3_with_a_fix_that_works(runs, name):
    run, code = runs[name], MISPLACED[name][1]
    assert (run["status"], f"[{code}]" in run["stderr"]) == (3, True), run["stderr"]
    assert run["report"]["placement"]["verdict"] == "fallback"
    assert run["report"]["findings"][0]["code"] == code
    assert "mesh" in run["pasted"], run["pasted"]["stderr"]


@pytest.mark.parametrize("name", BAD_INPUT)
def test_bad_input_exits_2_with_the_value_and_the_cure(runs, name):
    run = runs[name]
    assert (run["status"], BAD_INPUT[name][1] in run["stderr"]) == (2, True), run["stderr"]
    assert "fix: " in run["stderr"]
    assert len(complaints(run).splitlines()) == 2


def test_the_fix_for_an_unused_macro_works_when_pasted(runs):
    assert "[gin_unused_macro]" in runs["macro"]["stderr"]
    assert runs["macro"]["pasted"].get("batch_size") == 2, runs["macro"]["pasted"]["stderr"]


def test_the_fix_for_a_wide_table_works_when_pasted(runs, folder):
    pasted = runs["tsv_columns"]["pasted"]
    assert "mesh" in pasted, pasted["stderr"]
    assert re.search(r"pandas.csv has 1 example .*\n  input:  'one, two'\n  target: '1 2'", pasted["stderr"])
    assert (folder / "tsv_columns/mtflms/data/train.tsv").read_text() == "one, two\t1 2\n"


@pytest.mark.parametrize("name", PRESET_NAMES)
def test_each_preset_loads_by_name_with_no_finding(runs, name):
    assert ("mesh" in runs[name], complaints(runs[name])) == (True, "")


def test_a_released_config_loads(runs):
    run = runs["released"]
    assert (run.get("mesh"), run.get("activations")) == (["batch:2", BOTH], "float32"), run["stderr"]
    for dropped in ("sentencepiece_vocabulary", "a_parameter_that_went", "a_configurable_that_went", "train_model"):
        assert dropped in run["stderr"]
    assert "[gin_stale_config]" in run["stderr"]
    assert "8x8" in run["stderr"]


def test_only_the_users_own_dtype_survives(runs):
    assert runs["bfloat16"]["activations"] == "bfloat16"
    assert runs["t5s_bfloat16"]["activations"] == "float32"


def test_a_batch_per_replica_grows_with_the_cards(runs):
    assert (runs["per_replica"]["batch_size"], runs["per_replica"]["mesh"][0]) == (6, "batch:2")


def test_the_vocabulary_in_the_model_dir_is_found(runs):
    assert runs["vocabulary_beside"]["vocabulary"] == "vocabulary_beside/spiece.model"


def test_lesser_faults_warn_and_go_on(runs):
    assert "warning [gin_unused_macro]" in runs["stray_macro"]["stderr"]
    assert "d_model=8" in runs["stray_macro"]["stderr"]
    assert "warning [mesh_device_missing]" in runs["warn"]["stderr"]
    assert runs["warn"]["mesh"] == ["", ["gpu:2"]]
    assert runs["stray_macro"]["status"] == 0


def test_the_log_goes_to_a_file_unless_verbose(runs, folder):
    assert "model_type=bitransformer" in runs["verbose"]["stderr"]
    assert "model_type=bitransformer" in (folder / "default/mtflms/run.log").read_text()


def test_t5s_own_tsv_function_gets_a_clean_file(runs, folder):
    assert runs["stock_tsv"]["status"] == 0, runs["stock_tsv"]["stderr"]
    assert (folder / "stock_tsv/mtflms/data/train-0.tsv").read_text() == "one\t1\n"


def test_no_gpu_stops_before_the_model_unless_allowed(folder):
    commands = {"no_gpu": TINY, "ignored": [*TINY, *params("PlacementConfig.on_fallback=ignore")]}
    runs = run_all(folder, None, until_model=commands)
    assert (runs["no_gpu"]["status"], "mesh" in runs["no_gpu"]) == (3, False)
    assert runs["no_gpu"]["report"]["placement"]["verdict"] == "no_gpu"
    assert runs["no_gpu"]["report"]["findings"][0]["code"] == "no_gpu"
    assert "warning [no_gpu]" in runs["no_gpu"]["pasted"]["stderr"]
    assert runs["no_gpu"]["pasted"]["mesh"] == runs["ignored"]["mesh"] == ["", [""]]
    assert complaints(runs["ignored"]) == ""


def test_help_needs_no_tensorflow():
    code = "import sys; from mtflms.cli.main import main; answer([main(['t5', '--help']), 'tensorflow' in sys.modules])"
    finished = processes.run_python(code)
    assert finished.answer == [0, False]
    assert "tsv.gin" in finished.stdout
