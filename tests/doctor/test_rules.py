import io

import pytest

from mtflms.doctor import explain_exception
from mtflms.doctor.codes import FOLLOWS_FROM, install_cuda
from mtflms.doctor.logs import diagnose_text
from mtflms.doctor.logtext import windows
from mtflms.doctor.rules import RULES
from mtflms.doctor.scan import Rule, Scanner
from tests.doctor import examples as logs
from tests.doctor.examples import BY_RULE, EXAMPLES, GPU, STEP, answer_of


def seen(rules, log):
    scanner = Scanner(rules)
    for window in windows(io.BytesIO(log.encode()), "log"):
        scanner.feed(window)
    return set(scanner.sightings)


@pytest.mark.parametrize(("name", "answer", "log"), EXAMPLES, ids=[name for name, _, _ in EXAMPLES])
def test_each_rule_gives_its_answer(name, answer, log):
    assert name in seen(RULES, log)
    diagnosis = diagnose_text(log)
    assert answer_of(diagnosis) == answer
    assert all(finding.fix and finding.evidence for finding in diagnosis.root_causes)


def test_every_rule_and_every_pattern_has_an_example():
    assert [rule.name for rule in RULES if rule.signs] == list(BY_RULE)
    for rule in RULES:
        for sign in rule.signs:
            alone = [Rule("alone", "", "harmless", "", (sign,))]
            candidates = BY_RULE[rule.name][1:] if sign.then or sign.line else [sign.phrase]
            assert any(seen(alone, log) for log in candidates), (rule.name, sign)


def test_rules_refer_only_to_rules_that_exist():
    assert {name for rule in RULES for name in (*rule.needs, *rule.unless, *rule.overruled_by, *rule.quotes)} <= set(
        BY_RULE
    )


def test_no_code_follows_from_itself():
    def causes(code, path):
        assert code not in path
        for cause in FOLLOWS_FROM.get(code, ()):
            causes(cause, (*path, code))

    for code in FOLLOWS_FROM:
        causes(code, ())


@pytest.mark.parametrize(
    ("log", "root", "lower"),
    [
        (logs.SKIPPED + logs.COLOCATED + "Killed", "missing_cuda_libraries", {"op_on_cpu", "host_killed"}),
        (
            logs.not_loaded("libcudart.so.11.0") + logs.not_loaded("libcuda.so.1"),
            "no_driver",
            {"missing_cuda_libraries"},
        ),
        (logs.SKIPPED + "mtflms: [no_gpu] TensorFlow has no usable GPU.", "missing_cuda_libraries", {"no_gpu"}),
        (logs.created(213) + "Invalid device ordinal value (1)", "gpu_opened_early", {"gpu_busy"}),
        (logs.not_loaded("libcuda.so.1") + "driver version is insufficient", "no_driver", set()),
        (GPU + "CUBLAS_STATUS_ALLOC_FAILED\nFailed to get convolution algorithm", "workspace_oom", set()),
        (logs.oom() + "mtflms: [error] ResourceExhaustedError", "device_oom", set()),
        (logs.created(213) + logs.oom(), "gpu_busy", {"device_oom"}),
        (GPU + logs.PINNED + logs.oom() + "Killed", "pinned_host_oom", {"device_oom", "host_killed"}),
        (logs.IDLE_LMS + GPU + logs.oom(), "nothing_swapped", {"device_oom"}),
        (logs.NO_RUNTIME + logs.TRACEBACK + logs.STALE, "gin_stale_config", {"missing_cuda_libraries"}),
        (logs.NO_RUNTIME + "Aborted", "crashed", {"missing_cuda_libraries"}),
        (GPU + STEP + "The writer failed\nAborted", "crashed", {"unexplained_error"}),
        (GPU + STEP + "mtflms: the run died.\nRoot cause\n  [crashed] It crashed.", "crashed", set()),
        (logs.NO_RUNTIME + "Killed", "missing_cuda_libraries", {"host_killed"}),
    ],
)
def test_consequences_rank_below_their_cause(log, root, lower):
    diagnosis = diagnose_text(log)
    assert answer_of(diagnosis) == root
    assert {finding.code for finding in diagnosis.findings if finding.severity == "warning"} == lower


@pytest.mark.parametrize(
    ("fault", "code", "recovery"),
    [
        (logs.NO_RUNTIME, "missing_cuda_libraries", GPU + STEP),
        (logs.SKIPPED, "missing_cuda_libraries", GPU + STEP),
        (logs.PTX, "unsupported_gpu", GPU + STEP),
        (logs.oom(), "device_oom", GPU + STEP),
    ],
)
def test_only_a_later_line_overrules(fault, code, recovery):
    assert answer_of(diagnose_text(fault + recovery)) == "healthy"
    assert answer_of(diagnose_text((fault + recovery).replace("\n", " "))) == "healthy"
    assert answer_of(diagnose_text(recovery + fault)) == code


@pytest.mark.parametrize(
    "log",
    [
        GPU + "[LMS][0] 420 tensors will be swapped out",
        GPU + "[LMS][0] 42\n0 tensors will be swapped out",
        GPU + "inputs: Two Hikers Killed By Bear\ntargets: who was killed\nexit 1370 of the motorway",
        GPU + '"OOMKilled": false',
        "UserWarning: unable to load a plugin: undefined symbol: _ZN3tsl6StatusC1Ev\n" + GPU,
        GPU + "AutoGraph could not transform it. Cause: module 'tensorflow_core' has no attribute 'x'",
        GPU + "Hint: to list tensors when OOM happens, add report_tensor_allocations_upon_oom",
        logs.created(512) + STEP,
        logs.created(1024) + STEP,
        logs.created(3117, "NVIDIA A100-SXM4-40GB") + STEP,
        logs.created(613, "NVIDIA Tegra X1"),
        f"Created TensorFlow device ({logs.GPU_0} with 0 MB memory) -> physical PluggableDevice (device: 0, name: M1)",
    ],
)
def test_lookalikes_are_no_fault(log):
    assert answer_of(diagnose_text(log)) in ("healthy", "undetermined")
    assert answer_of(diagnose_text(f"{log}\n{STEP}")) == "healthy"


def test_only_the_last_run_in_a_launchers_log_counts():
    launch = "mtflms: a new run: mtflms t5\n"
    assert answer_of(diagnose_text(launch + logs.STALE + launch + GPU + STEP)) == "healthy"
    (cause,) = diagnose_text(launch + logs.oom(shape="1,1") + launch + logs.oom()).root_causes
    assert [quote[:7] for quote in cause.evidence] == ["line 4:"]


def test_an_empty_list_of_devices_is_no_gpu():
    assert answer_of(diagnose_text(f"Adding visible gpu devices: 2021-03-04 05:06:07.1: I {STEP}")) == "undetermined"


def test_the_harmless_allocator_line_is_harmless_wherever_it_is_cut():
    assert not any(diagnose_text(GPU + logs.RETRY[:cut]).root_causes for cut in range(len(logs.RETRY)))


def test_a_device_line_that_is_cut_short_still_counts():
    assert {answer_of(diagnose_text(f"{line[:30]}\n{STEP}")) for line in (logs.created_v1(10750), GPU)} == {"healthy"}


def test_harmless_lines_are_called_harmless():
    findings = diagnose_text("INFO:tensorflow:Running train on CPU\n" + logs.RETRY + GPU + STEP).findings
    assert {finding.severity for finding in findings} == {"harmless"}
    assert {"not_on_tpu", "allocator_retry"} <= {finding.code for finding in findings}


@pytest.mark.parametrize(
    ("libraries", "command"),
    [
        (["libcudart.so.10.0", "libcudnn.so.7"], "cudatoolkit=10.0 cudnn=7"),
        (["cudart64_101.dll"], "cudatoolkit=10.1"),
        (["libcudart.so.11.0"], "cudatoolkit=11.2"),
        (["libcublas.so.12"], "tensorflow[and-cuda]"),
        (["librocblas.so"], "ROCm"),
    ],
)
def test_the_cure_names_the_release_that_the_log_wants(libraries, command):
    assert command in install_cuda(libraries)
    assert command in diagnose_text("".join(map(logs.not_loaded, libraries))).findings[0].fix


def test_an_exception_is_explained_with_its_log(tmp_path):
    log = tmp_path / "run.log"
    log.write_text("start\n" + logs.created(213))
    error = RuntimeError(logs.oom())
    assert [finding.code for finding in explain_exception(error)] == ["device_oom"]
    assert [finding.code for finding in explain_exception(error, tmp_path / "absent")] == ["device_oom"]
    cause, consequence = explain_exception(error, log)
    assert (cause.code, consequence.code, consequence.severity) == ("gpu_busy", "device_oom", "warning")
    assert cause.evidence[0].startswith("line 2: Created device")
    assert explain_exception(KeyError("inputs"), log) == ()


def test_an_exception_that_tells_of_another_process_crashing_keeps_its_traceback():
    assert explain_exception(RuntimeError("The tokenizer exited with code 139")) == ()


@pytest.mark.parametrize(
    ("wanted", "absent", "words"),
    [
        ("libcudnn_cnn_infer.so.8", "libcuda.so", "/usr/lib/wsl/lib"),
        ("libcudnn_cnn_infer.so.8", "libnvrtc.so", "ln -sf"),
        ("libcudnn_ops_infer.so.8", "libcublas.so.11", "cudatoolkit=11.2"),
        ("libcudnn_cnn_train.so.8", "libz.so.1", "zlib1g"),
        ("libcusolver.so.11", "libgomp.so.1", "the package that has libgomp.so.1"),
    ],
)
@pytest.mark.parametrize(
    "form", ["Could not load library {}. Error: {}", "Could not load dynamic library '{}'; dlerror: {}"]
)
def test_the_library_that_is_missing_is_named_and_not_the_one_that_needs_it(form, wanted, absent, words):
    (cause,) = diagnose_text(GPU + form.format(wanted, absent) + ": cannot open shared object file").root_causes
    assert cause.code == "missing_cuda_libraries"
    assert cause.message.endswith(f" {absent}.")
    assert words in cause.fix
    assert "cudnn=" not in cause.fix


def test_a_library_that_needs_the_driver_means_no_driver():
    log = "Could not load library libcudnn_ops.so.9. Error: libcuda.so.1: cannot open shared object file"
    assert answer_of(diagnose_text(log)) == "no_driver"


@pytest.mark.parametrize(
    ("capability", "runtime", "when_silent", "when_failed"),
    [
        ("8.6", "libcudart.so.10.1", True, True),
        ("8.9", "cudart64_100.dll", True, True),
        ("12.0", "libcudart.so.11.0", True, True),
        ("7.5", "libcudart.so.9.0", False, True),
        ("7.5", "libcudart.so.10.0", False, False),
        ("8.6", "cudart64_110.dll", False, False),
        ("6.1", "libcudart.so.8.0", False, False),
    ],
)
def test_a_card_is_too_new_only_for_a_cuda_from_before_it(capability, runtime, when_silent, when_failed):
    log = f"Successfully opened dynamic library {runtime}\n" + GPU.replace("8.6", capability)
    answers = [answer_of(diagnose_text(log + ending)) for ending in ("", logs.BLAS_FAILED, STEP)]
    assert answers == [
        *("unsupported_gpu" if is_it else "undetermined" for is_it in (when_silent, when_failed)),
        "healthy",
    ]


def test_a_stall_names_the_ranks_and_is_over_once_steps_follow():
    log = GPU + logs.STALL + "HorovodAllreduce_w_0 [missing ranks: 2, 3]\n"
    assert "rank 2,3" in diagnose_text(log).root_causes[0].message
    assert answer_of(diagnose_text(log + STEP)) == "healthy"
