"""`healthy` needs steps, and an ending that a working run has. See Note [Endings]."""

import gettext
import io
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtflms.doctor import logtext
from mtflms.doctor.logs import diagnose_stream, diagnose_text
from tests.doctor.examples import BAR, GPU, IGNORED, TRACEBACK, answer_of

START = "2024-01-08 16:43:30.1: I tensorflow/core/cpu_feature_guard.cc:9] This TensorFlow binary is optimized\n"
STEPS = {
    "Estimator": "INFO:tensorflow:loss = 2.31, step = 200 (4.1 sec)\n",
    "Mesh TF": "I0108 16:44:01.5 1402 tpu_estimator.py:9] global_step/sec: 0.52\n",
    "BERT": "INFO:tensorflow:examples/sec: 21.4\n",
    "Keras 1": "Epoch 1/2\n - 31s - loss: 0.51 - acc: 0.80\n",
    "Keras 2": "Epoch 1/2\n\r 7/90 [>....] - ETA: 9s - loss: 1.2034 - mean_absolute_error: 0.4120",
    "Keras 3": "\x1b[1m9/9\x1b[0m \u2501\u2501\u2501 \x1b[1m2s\x1b[0m 9ms/step - accuracy: 0.5510 - loss: 1.2034",
    "tqdm": "\r 4%|    | 4/90 [00:01<00:17, 5.01it/s, loss=0.9]\r 5%|    | 5/90 [00:01<00:17, 5.01it/s, loss=0.8]",
    "a loop": "epoch 3 batch 40: loss 0.4412, error 12.5%\n",
    "mtflms": "step 40/100  loss 2.113  310 examples/s (emulated)  peak 91.0 MiB\n",
}
CALM = (
    "",
    "Epoch 2/2",
    "Done!",
    "Test error: 0.8%",
    "training time\n1108",
    "Model saved in out/model.ckpt",
    "Process finished with exit code 0",
    "(tf) me@box:~/work$ ",
    "INFO:tensorflow:decoded: the hiker was killed and the rescue failed",
    "WARNING:tensorflow:From a.py:9: f is deprecated.\nInstructions for updating:\nUse standard file APIs.",
    "a.py:9: UserWarning: could not find a font\n  warnings.warn(message)",
    "2024-01-08 16:45:00.1: W tensorflow/core/a.cc:9] Error occurred when finalizing GeneratorDataset iterator",
    "2024-01-08 16:45:00.1: W tensorflow/core/a.cc:9] OP_REQUIRES failed at it.cc:9 : Out of range: End of sequence",
    IGNORED,
    "Total time: 31 seconds",
    "[1]+  Done                    nohup python fit.py",
    "Validating\n" + BAR,
    "^C" + TRACEBACK + "    raise TimeoutError\nKeyboardInterrupt\nProcess finished with exit code 130",
)
DEATHS = {
    "已杀死": "host_killed",
    "Getötet": "host_killed",
    "Terminado (killed)": "host_killed",
    "run.sh: строка 4: 9120 Убито              python fit.py": "host_killed",
    "[1]+  Processus arrêté      python fit.py": "host_killed",
    "Aborted": "crashed",
    "Abort trap: 6": "crashed",
    "段错误 (核心已转储)": "crashed",
    "Illegal instruction": "crashed",
    "进程已结束,退出代码 -1073740791 (0xC0000409)": "crashed",
    "F0000 00:00:1700000000.123456    4410 gemm.cc:88] Bad shape": "crashed",
    r"2024-01-08 16:45:00.1: F T:\src\core\event_mgr.cc:206] Unexpected Event status: 1": "crashed",
    "Terminated": "killed",
    "=>> PBS: job killed: walltime 3612 exceeded limit 3600": "killed",
    "Process finished with exit code 1": "undetermined",
    "进程已结束,退出代码 1": "undetermined",
    "srun: error: n7: task 1: Exited": "undetermined",
    "2024-01-08 16:45:00.1: E tensorflow/core/a.cc:9] Stream 7 is in state 2": "undetermined",
    "Connection to 10.0.0.2 closed by remote host.": "undetermined",
    "The kernel appears to have died. It will restart in 5.0": "undetermined",
    "KeyError: 7": "undetermined",
    "[Done] exited with code=null in 12.3 seconds": "undetermined",
    "INFO:trainer:Received SIGTERM": "undetermined",
    "run.sh: line 3: 9120 Alarm clock             python fit.py --rate 0.1": "undetermined",
    "[1]+  Exit 1                  nohup python fit.py --epochs 3": "undetermined",
    "Complété": "undetermined",
    "Job has reached its walltime limit of 24 hours": "undetermined",
    "The lease ran out after 24 hours": "undetermined",
    "Trace/BPT trap: 5": "undetermined",
    "Connection reset by 10.0.0.5 port 22": "undetermined",
    "Lost touch with worker 0": "undetermined",
    "Premature end of file": "undetermined",
    "^C": "undetermined",
}
EPILOGUES = ("", "\n", "\nme@box:~$ ", "\r\n\r\n")


@pytest.mark.parametrize("kind", STEPS)
def test_steps_and_a_calm_ending_are_healthy(kind):
    log = START + GPU + STEPS[kind]
    assert [ending for ending in CALM if answer_of(diagnose_text(f"{log}\n{ending}")) != "healthy"] == []


@pytest.mark.parametrize("ending", DEATHS)
def test_a_death_gets_its_code_and_is_quoted(ending):
    diagnosis = diagnose_text(GPU + STEPS["Estimator"] + ending)
    assert answer_of(diagnosis) == DEATHS[ending]
    (quote,) = diagnosis.findings[0].evidence
    assert quote.startswith("line 3: ")
    assert quote.endswith(ending.split()[-1])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(*map(st.sampled_from, (list(STEPS), (*CALM[:7], IGNORED), list(DEATHS), EPILOGUES)), st.integers(200, 3000))
def test_no_death_is_healthy_wherever_it_lands(kind, calm, death, epilogue, block_bytes):
    log = START + GPU + STEPS[kind] * 20 + (calm and f"\n{calm}\n") + death + epilogue
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logtext, "BLOCK_BYTES", block_bytes)
        assert diagnose_text(log).verdict != "healthy"


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.sampled_from(list(STEPS)), st.text(st.characters(categories=["Lo", "Ll"], min_codepoint=192), min_size=2))
def test_a_word_of_any_language_at_the_end_is_not_healthy(kind, word):
    assert diagnose_text(GPU + STEPS[kind] + word).verdict != "healthy"


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "koi8_r"])
def test_a_notice_in_a_legacy_encoding_is_not_healthy(encoding):
    notice = {"gbk": "已杀死", "shift_jis": "強制終了", "koi8_r": "Убито"}[encoding]
    assert diagnose_stream(io.BytesIO((GPU + STEPS["BERT"] + notice).encode(encoding))).verdict == "undetermined"


def test_killed_is_known_in_each_language_of_this_c_library():
    catalogues = sorted(Path("/usr/share/locale").glob("*/LC_MESSAGES/libc.mo"))
    names = {gettext.GNUTranslations(io.BytesIO(path.read_bytes())).gettext("Killed") for path in catalogues}
    answers = {name: answer_of(diagnose_text(GPU + STEPS["BERT"] + name)) for name in {"Killed", *names}}
    assert "healthy" not in answers.values()
    assert list(answers.values()).count("host_killed") > 0.9 * len(answers)  # A newer library may add a language.


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "Epoch 1/10",
        "INFO:tensorflow:Saving checkpoints for 5000 into out/model.ckpt.",
        "INFO:tensorflow:global_step/sec: 0",
        "Namespace(aux_loss=0.5, epoch=3)",
        "label_smoothing_loss: 0.001",
        "Epoch 1:   0%|    | 0/90 [00:00<?, ?it/s]",
        "Tokenizing:" + BAR,
        "mtflms: ok. The step fits.",
        TRACEBACK + "KeyboardInterrupt",
        STEPS["Estimator"] + START + GPU,
    ],
)
def test_a_log_that_stops_before_any_step_says_so(rest):
    diagnosis = diagnose_text(START + GPU + rest)
    assert diagnosis.verdict == "undetermined"
    assert "no_progress" in {finding.code for finding in diagnosis.findings}


@pytest.mark.parametrize("death", [TRACEBACK + "KeyError: 7\n", "\nThe loader failed\n"])
def test_the_bar_that_tqdm_draws_at_exit_does_not_hide_a_death(death):
    assert diagnose_text(GPU + STEPS["tqdm"] + death + STEPS["tqdm"].split("\r")[-1]).verdict == "undetermined"


def test_an_earlier_runs_death_does_not_count_and_does_not_excuse_this_ones():
    run = START + GPU + STEPS["Estimator"]
    for death in ("已杀死\n", "Segmentation fault\n", TRACEBACK, "JOB 7 CANCELLED AT 2024-05-06 DUE TO TIME LIMIT\n"):
        assert answer_of(diagnose_text(run + death + run)) == "healthy"
        assert answer_of(diagnose_text(run + death + run + "Complété")) == "undetermined"
        assert answer_of(diagnose_text(run + death + run + "Killed")) == "host_killed"


def test_an_ending_far_from_the_last_step_keeps_its_line_number():
    log = GPU + STEPS["BERT"] + "INFO:tensorflow:Writing one more example to the file.\n" * 9000 + "Aborted\n"
    assert diagnose_text(log).root_causes[0].evidence == ("line 9003: Aborted",)


def test_a_log_that_is_indented_as_a_whole_does_not_pass_for_one_message():
    log = GPU + STEPS["Estimator"] + "INFO:tensorflow:Saving.\n"
    for margin in ("    ", "> "):
        assert diagnose_text(textwrap.indent(log + "  a detail that failed", margin)).verdict == "healthy"
        assert diagnose_text(textwrap.indent(log + "the writer failed", margin)).verdict == "undetermined"
