"""Rules for the ways in which a run that has its GPU and its memory dies, hangs or diverges."""

from __future__ import annotations

import re

from mtflms.doctor.progress import NAN_LOSS
from mtflms.doctor.scan import Facts, Rule, Sign, fact

_STATUS = r"(?:ed|ing)?(?:with)?_?(?:code|status|value)?[:=(]?"
_END = r"(?!\d(?!\d{3}-))"  # In a log that was joined into one line, a date may follow.
_NOT_A_FINALIZER = r"(?!:file[^,]{0,300},line\d+,in__del__)"  # Python prints its error, and goes on.
_NOT_THE_END_OF_DATA = r"(?!out_?of_?range)"
_RANKS = r"(\d{1,5}(?:,\d{1,5}){0,15})"
# The first CUDA that supports each compute capability.
_FIRST_CUDA = {(7, 0): 9, (7, 5): 10, (8, 0): 11, (10, 0): 12}
_NEWER_CUDA = (
    'Install a TensorFlow whose CUDA knows the card: pip install "tensorflow[and-cuda]==2.15.1", or the newest from '
    "capability 10.0 on. 1.x code runs there under mtflms run --tf1."
)


def _capabilities(facts: Facts) -> list[tuple[int, ...]]:
    return [tuple(map(int, re.findall(r"\d+", text))) for text in facts["capability"].details]


def _is_card_too_new(facts: Facts) -> bool:
    if not {"capability", "cuda_release"} <= facts.keys():
        return False
    cards = _capabilities(facts)
    needed = max((first for since, first in _FIRST_CUDA.items() for card in cards if card >= since), default=0)
    return all(int(release) < needed for release in facts["cuda_release"].details)


def _is_card_a_generation_ahead(facts: Facts) -> bool:
    """Kernels for 7.0 also run on a 7.5 card, so that pair is at fault only if something fails."""
    return _is_card_too_new(facts) and max(_capabilities(facts)) != (7, 5)


_NAN = Sign("loss", r"(?:is)?[:=(\[]{0,2}-?(?:nan|inf)", line=f"(?i){NAN_LOSS}")
_CAPABILITY = (Sign("compute capability:", r"(\d{1,2}\.\d)"), Sign("major:", r"(\d{1,2}minor:\d)"))

# fmt: off
RULES = (
    fact("capability", *_CAPABILITY),
    fact("cuda_release",
         Sign("opened dynamic library", r"(?:lib)?cudart(?:\.so\.|64_)(1\d|[7-9])"),
         Sign("opened CUDA library", r"(?:lib)?cublas(?:\.so\.|64_)(1\d|[7-9])")),
    Rule("cuda_too_old", "unsupported_gpu", "cause",
         "The card is newer than CUDA {cuda_release}, which this TensorFlow was built for.",
         _CAPABILITY, _NEWER_CUDA, provided=_is_card_a_generation_ahead,
         overruled_by=("progress",), weak=True, quotes=("cuda_release",)),
    Rule("kernel_failed_on_new_card", "unsupported_gpu", "fatal",
         "The libraries of CUDA {cuda_release} fail, or compute wrongly, on a card as new as this.",
         (Sign("Blas", r"\w{1,16}?launchfailed"), Sign("_STATUS_EXECUTION_FAILED"), _NAN),
         _NEWER_CUDA, provided=_is_card_too_new, quotes=("capability", "cuda_release")),

    fact("driver_compiles", Sign("Relying on driver to perform ptx"), Sign("fall back to the GPU driver")),
    Rule("ptxas_fatal", "ptxas_failed", "fatal", "ptxas, CUDA's assembler, failed to compile a kernel.",
         (Sign("ptxas returned an error"),)),
    Rule("ptxas_unusable", "ptxas_failed", "fatal", "ptxas, CUDA's assembler, is missing or does not run.",
         (Sign("ptxas exited with non-zero"), Sign("Failed to launch ptxas"), Sign("Couldn't invoke ptxas"),
          Sign("Couldn't find ptxas"), Sign("Couldn't find a suitable version of ptxas"),
          Sign("No PTX compilation provider is available")),
         unless=("driver_compiles", "ptxas_fatal"), overruled_by=("progress",)),

    Rule("kernel_fault", "gpu_fault", "fatal", "A kernel failed on the card, and CUDA cannot go on after that.",
         (Sign("CUDA_ERROR_ILLEGAL_"), Sign("CUDA_ERROR_LAUNCH_FAILED"), Sign("CUDA_ERROR_LAUNCH_TIMEOUT"),
          Sign("CUDA_ERROR_MISALIGNED_ADDRESS"), Sign("CUDA_ERROR_ECC_UNCORRECTABLE"),
          Sign("an illegal memory access was"), Sign("Memory access fault by GPU"))),

    Rule("shm_full", "shm_too_small", "fatal", "/dev/shm, through which the processes share memory, is too small.",
         (Sign("Error while creating shared memory segment"), Sign("failed to extend /dev/shm"),
          Sign("NCCL WARN Call to posix_fallocate failed"), Sign("insufficient shared memory (shm)"))),
    Rule("no_space", "disk_full", "fatal", "A disk is full, or its quota is used up.",
         (Sign("No space left on device"), Sign("Disk quota exceeded"), Sign("not enough space on the disk")),
         unless=("shm_full",), overruled_by=("progress",)),
    Rule("nccl", "collective_failed", "fatal", "NCCL could not connect the cards, or lost one of them.",
         (Sign("ncclCommInitRank failed"), Sign("ncclAllReduce failed"), Sign("NCCL: unhandled"))),
    Rule("stall", "ranks_stalled", "cause", "Some ranks wait for others that do not answer, so the run hangs.",
         (Sign("waiting for remainder of ranks"), Sign("Stalled ranks:"),
          Sign("still waiting for response from worker")),
         overruled_by=("progress",)),
    Rule("missing_ranks", "ranks_stalled", "cause", "They wait for rank {}, which never joined.",
         (Sign("missing ranks:", _RANKS),), overruled_by=("progress",)),
    Rule("diverged", "nan_loss", "cause", "The loss became NaN or infinite.",
         (_NAN, Sign("NaN loss during training"), Sign("Invalid loss, terminating"), Sign("Tensor had NaN values"),
          Sign("Tensor had Inf values")),
         overruled_by=("finite_loss",)),

    Rule("time_limit", "killed", "fatal", "The scheduler ended the job at its time limit.",
         (Sign("DUE TO TIME LIMIT"), Sign("job killed: walltime"), Sign("TERM_RUNLIMIT")),
         "Ask for more time (Slurm: --time), or submit the job again to resume from its last checkpoint."),
    Rule("cancelled", "killed", "fatal", "The job was cancelled, or preempted by another.",
         (Sign("CANCELLED AT", r"\d{4}-"), Sign("TERM_OWNER"), Sign("TERM_PREEMPT")),
         unless=("time_limit", "oom_killer")),
    Rule("terminated", "killed", "fatal", "A user, a scheduler or a time limit sent the run a signal to stop.",
         (Sign("exit", rf"{_STATUS}143{_END}"), Sign("signal 15", line=r"(?:on|by|with|eceived) signal 15\b")),
         last_resort=True),
    Rule("aborted", "crashed", "fatal", "The process crashed, outside Python's control.",
         (Sign("Segmentation fault"), Sign("(core dumped)"), Sign("Fatal Python error"),
          Sign("Windows fatal exception"), Sign("terminate called", r"after|without"), Sign("Check failed:"),
          Sign("(0xC0000", r"(?!13a)[\da-f]{3}\)"),  # Windows' status for a crash. 13A is Ctrl-C.
          Sign("exit", rf"{_STATUS}(?:13[24569]|-(?:[4678]|11)|-107374(?!1510)\d{{4}}|32212(?!25786)\d{{5}}){_END}"),
          Sign("exited on signal", rf"(?:[4678]|11){_END}"), Sign("Process received signal"),
          Sign("double free or corruption"), Sign("free(): invalid"), Sign("Attempt to free invalid pointer"),
          Sign("stack smashing detected")),
         last_resort=True),

    # The next three have no phrases: `last_lines` finds them. See Note [Endings].
    Rule("fatal_line", "crashed", "fatal", "A line of the level F, for fatal, ended the process.", (),
         last_resort=True),
    Rule("alarming_line", "unexplained_error", "warning",
         "A line after the last step tells of a failure.", ()),
    Rule("unknown_ending", "unexplained_error", "warning",
         "The last line is not a step, a result or a logger's message, so it may be how the run died.", ()),
    Rule("crash", "unexplained_error", "warning", "The run met an error that no rule explains.",
         (Sign("Traceback (most recent call last)", _NOT_A_FINALIZER), Sign("root error(s) found"),
          Sign("tensorflow.python.framework.errors_impl.", r"\w{1,40}error:"),
          Sign("CUDA_ERROR_INVALID_"), Sign("CUBLAS_STATUS_"), Sign("CUDNN_STATUS_"),
          Sign("MIOpen Error:"), Sign("Error reported to Coordinator"), Sign("Error recorded from"),
          Sign("Reraising captured error"), Sign("StartAbort", _NOT_THE_END_OF_DATA),
          Sign("An error was raised"), Sign("Horovod has been shut down"), Sign("ran out of data; interrupting"),
          Sign("OP_REQUIRES failed", r"at[\w.]{1,60}:\d+:" + _NOT_THE_END_OF_DATA), Sign("mtflms: [error]")),
         overruled_by=("progress", "interrupted")),
)
# fmt: on
