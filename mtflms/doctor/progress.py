"""The lines that show that training ran. `healthy` needs one, and a fault that one follows did not end the run."""

from __future__ import annotations

from mtflms.doctor.scan import Sign, fact

# tqdm draws its bar once more as Python exits, after the traceback. So a bar never shows that a run got past a fault.
_NOT_A_BAR = r"^(?!.*\[[\d:]+(?:<[\d:?]+)?, )"
_NOT_A_SETTING = r"(?!.*(?:Namespace\(|\s--\w|[Hh][Pp]arams))"
_COUNTER = r"(?=.*(?:(?<![a-z])(?:step|epoch|iter|iteration|batch)[\s:=#\[(]{0,4}\d|\d ?/ ?\d|\ds - |\d% ?\|))"
_VALUE = r"(?:is|value)?[:=(\[]{0,2}-?\d{1,12}"
_ABOVE_ZERO = r"[:=]?(?:0\.0*)?[1-9]"

NAN_LOSS = r"(?<!val_)(?<!best[ _])loss(?: is)?[\s:=(\['\"]{1,4}-?(?:nan|inf)\b"


def _measured(name: str, also: str = "") -> Sign:
    """A figure beside a counter, or with more digits than a setting has. A program's flags hold these words too."""
    many_digits = rf"(?=.*{name}\W{{1,4}}\d+\.(?!0*\d\b)\d{{3}})"
    return Sign(name, _VALUE + r"\.\d", line=f"(?i){_NOT_A_BAR}{_NOT_A_SETTING}{also}(?:{_COUNTER}|{many_digits})")


FINITE_LOSS = fact("finite_loss", _measured("loss", also=f"(?!.*{NAN_LOSS})"))
# fmt: off
STEPS = fact(
    "progress",
    *map(_measured, ("loss", "cost", "accuracy", "perplexity", "duration")),
    Sign("/step -"), Sign("global_step/sec", _ABOVE_ZERO), Sign("Loss for final step:", r"-?\d"),
    Sign("examples/sec", _ABOVE_ZERO), Sign("images/sec", _ABOVE_ZERO), Sign("img/sec per", r"\w{3}" + _ABOVE_ZERO),
    Sign("sec/batch)"), Sign("sec/step)"),
    # mtflms prints "ok" with more words before the first step, and logs it alone when the run has ended.
    Sign("mtflms: ok.", line=r"mtflms: ok\.\s*$"), Sign(": measured peak", r"\d"),
)
# fmt: on
_BAR = r"[1-9]\d*(?:/\d+|it)\[[\d:]+(?:<[\d:]+)?,[\d.]+(?:[a-z]{2,12}/s|s/[a-z])"
BAR = fact("bar", Sign("|", _BAR))
NAMED_BAR = fact("named_bar", Sign("|", _BAR, line=r"(?i)loss|epoch|\btraining\b|step/s|s/step"))
# A bar with no name may be of reading data. One that moves after the first kernel has run is of the model.
KERNEL = fact("kernel_ran", Sign("Loaded cuDNN version"), Sign("opened dynamic library", "(?:lib)?cu(?:blas|dnn)"),
              Sign("opened CUDA library", "(?:lib)?cu(?:blas|dnn)"), Sign("will be used for the matrix"))  # fmt: skip

FACTS = (STEPS, FINITE_LOSS, BAR, NAMED_BAR, KERNEL)
