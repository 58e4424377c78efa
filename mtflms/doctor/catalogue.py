"""Every public code, with what it means and its usual cure, as `mtflms doctor --codes` prints them."""

from __future__ import annotations

from mtflms.doctor.codes import FIXES
from mtflms.doctor.rules import RULES

# What the doctor finds in a log or on a machine. Their cures are in FIXES.
_FAULTS = {
    "missing_cuda_libraries": "TensorFlow cannot load a CUDA library of the version that it was built for, so it goes"
    " on without the GPU.",
    "no_driver": "There is no kernel driver or libcuda, the container has no card, or the driver does not start.",
    "driver_mismatch": "The driver is older than TensorFlow's CUDA, or its kernel module and libcuda differ.",
    "gpu_hidden": "CUDA_VISIBLE_DEVICES, or its like for ROCm, names no real card.",
    "cpu_only_build": "The wheel has no GPU support, or two TensorFlow distributions are installed over each other.",
    "unsupported_gpu": "The card is older than this TensorFlow supports, or newer than its kernels or its CUDA.",
    "gpu_busy": "Another process holds the card.",
    "op_on_cpu": "An op has no GPU kernel for its type, or is colocated with one that has none, or the mesh names the"
    " CPU.",
    "mesh_device_missing": "The mesh, or the program, names a card that does not exist.",
    "mesh_mismatch": "The mesh does not suit the cards, or does not divide a dimension that it splits.",
    "gin_unused_macro": "A binding such as batch_size=2 sets a macro that nothing reads, and not the parameter.",
    "gin_stale_config": "A Gin file, often a released operative config, names a configurable or a parameter that is "
    "gone.",
    "device_oom": "The card is full.",
    "workspace_oom": "A kernel's scratch space did not fit.",
    "pinned_host_oom": "Page-locked host memory ran out, although CUDA's error says only OUT_OF_MEMORY.",
    "host_oom": "The host refused an ordinary allocation.",
    "host_killed": "The kernel's OOM killer ended the process. A log alone cannot tell that from kill -9.",
    "gpu_opened_early": "Something opened the cards before Horovod pinned one to the process.",
    "nothing_swapped": "IBM's Large Model Support was on and did nothing, usually because it finds the optimizer by "
    "name.",
    "version_mismatch": "The packages do not belong together, or the program was written for other versions.",
    "ptxas_failed": "ptxas is missing, is too old for the card, or had no room to run.",
    "gpu_fault": "A kernel failed on the card.",
    "shm_too_small": "NCCL or a data loader filled /dev/shm, to which Docker gives 64 MiB.",
    "disk_full": "A disk is full, or its quota is used up.",
    "collective_failed": "NCCL could not connect the cards, or lost one.",
    "ranks_stalled": "Ranks or workers wait for one that never joins.",
    "nan_loss": "The training loss is NaN or infinite, and no finite one follows.",
    "killed": "A user, a scheduler or a time limit sent the run a signal.",
    "crashed": "The process died outside Python's control.",
    "unexplained_error": "The log has an error that no rule explains, or does not end as a working run's does.",
}

# The meaning and the cure, which is empty where none is needed. In a run, each comes with a fix that suits that run.
_OTHERS = {
    "no_gpu": (
        "TensorFlow has no GPU, and the evidence does not say why.",
        "Run mtflms doctor on that machine, or log a run with TF_CPP_MIN_LOG_LEVEL=0.",
    ),
    "large_host_allocation": (
        "One tensor took over a tenth of the host's RAM. It matters only if the run is killed later.",
        "",
    ),
    "error": ("The training itself failed, for no reason that mtflms knows.", "Read the log that the message names."),
    "gpu_in_use": ("The log shows that TensorFlow had a GPU.", ""),
    "no_progress": (
        "The log shows a GPU and no training step. The run is starting, hangs, died in silence or logs no steps.",
        "Capture stdout too. If it still runs: py-spy dump --pid PID.",
    ),
    "incomplete_log": (
        "The log is empty, breaks off, or says nothing of a GPU.",
        "Capture stderr too, with TF_CPP_MIN_LOG_LEVEL=0.",
    ),
    "tensorflow_broken": (
        "TensorFlow is not installed, or importing it crashes or hangs.",
        "Reinstall it with the printed command.",
    ),
    "slow_link": (
        "A card at work has fewer PCIe lanes than it can use, which slows swapping. An idle card may narrow its link,"
        " so run the doctor during training to check it.",
        "Move it to a wider slot.",
    ),
    "low_host_memory": (
        "Less than 2 GiB of RAM is free within the cgroup's limit.",
        "Raise the limit, or stop other programs.",
    ),
    "bad_input": ("A flag, binding or file is wrong (exit status 2).", "Follow the printed fix."),
    "does_not_fit": (
        "No plan keeps the step within the budget (exit status 4).",
        "Apply the setting that the error prints.",
    ),
    "budget_above_card": (
        "SwapConfig.budget is more than TensorFlow can use of the card.",
        "Lower it, or set it to 'auto'.",
    ),
    "mesh_devices_shared": (
        "Several slices land on one card while others idle.",
        "Give each slice its own card in run.mesh_devices.",
    ),
    "unknown_shape": (
        "The graph leaves an input's shape open, so memory cannot be planned.",
        "Give the largest sizes in SwapConfig.shapes.",
    ),
    "sizes_measured": ("Nothing in the graph bounds the size of some tensors, so each step measures them.", ""),
    "needless_streaming": (
        "Variables were made on the host, though the step would fit with all on the card.",
        "For speed, bind SwapConfig.offload_state=False.",
    ),
    "update_on_host": (
        "The card has no room for the arithmetic on a large variable, such as a table's update, so the host does it.",
        "For speed, take a larger card or budget.",
    ),
    "slice_misplaced": (
        "A variable is not on the card on which the plan counted it.",
        "Give it and its ops one explicit device.",
    ),
    "peak_over_budget": (
        "The measured peak was above the budget, so something used the card that is no part of the step.",
        "Lower SwapConfig.budget as printed, or report it.",
    ),
    "peak_over_plan": ("The measured peak was within the budget, but well above the plan's.", ""),
    "plan_rejected": (
        "The plan failed mtflms' own check, and nothing of it ran.",
        "Report it, and try another budget.",
    ),
    "host_does_not_fit": (
        "The plan needs more host memory than SwapConfig.host_budget (exit status 4).",
        "Free RAM, or raise the budget as printed.",
    ),
    "oom_recovered": (
        "The card ran out of room, and training went on from a checkpoint, with the batches that it would have had.",
        "",
    ),
    "room_lost": (
        "Something else took a part of the card, and the step got a new plan for the rest.",
        "For speed, free it.",
    ),
    "room_regained": ("A part of the card is free again, and the step got a new plan.", ""),
    "replanned": ("The kernels or the link were not as planned for. Two plans were tried, and the faster stays.", ""),
    "other_rewriter_on": ("The step fits as it is, so XLA stays on.", ""),
    "strategy_refused": (
        "The model runs under a distribution strategy other than MirroredStrategy and OneDeviceStrategy.",
        "Use Horovod or a mesh.",
    ),
    "rank_not_pinned": (
        "One of several ranks on a machine has not been given a card of its own.",
        "Set gpu_options.visible_device_list to the local rank.",
    ),
    "xla_turned_off": (
        "The program asks for XLA, and the step has nothing for it to compile, or then no plan fits.",
        "Take a larger budget, or take out jit_compile, jit_scope, global_jit_level or --tf_xla_auto_jit.",
    ),
    "tsv_header": ("The first row of a TSV file was taken for a header.", "If it is data, bind TsvTask.header=False."),
    "tsv_empty_cell": (
        "Lines of a TSV file have an empty input or target. They are used.",
        "Remove those that are not examples.",
    ),
    "tsv_quotes": (
        "The quotes around cells of a TSV file fit two readings, and the likelier was taken.",
        "If it is wrong, bind TsvTask.quoted as printed.",
    ),
    "already_trained": (
        "The model_dir is at train_steps already, so nothing was trained.",
        "To go on, raise utils.run.train_steps as printed.",
    ),
    "waiting_for_checkpoint": (
        "No step is named, so the run waits for each new checkpoint.",
        "To run once, bind utils.run.eval_checkpoint_step=-1.",
    ),
    "added_tokens_unused": (
        "The model has tokens that were added in Transformers, and the run's own vocabulary does not know them.",
        "Give the examples as a table, and do not bind utils.run.vocabulary.",
    ),
    "remote_vocabulary": (
        "The task's vocabulary is on gs://, so an offline run waits for it.",
        "Bind SentencePiece.model_file.",
    ),
    "unknown_characters": (
        "A table has characters that the vocabulary lacks, so the model cannot read or write them.",
        "Replace them, or start from a model that has them, such as mT5 or ByT5.",
    ),
    "vocabulary_ids": (
        "The vocabulary does not pad with id 0 and end with id 1.",
        "Train it with pad_id=0 and eos_id=1.",
    ),
    "report_not_written": (
        "The report's folder is a URL or cannot be written. The run goes on.",
        "Give a local, writable folder.",
    ),
    "softgpu_unavailable": ("The software GPU cannot be built or loaded here.", "Follow the printed fix."),
    "no_estimator": (
        "The program under mtflms run made no Estimator and ran no model as a graph, so nothing was swapped.",
        "Train through an Estimator, a Session, Keras's fit or a tf.function, in the program's own process.",
    ),
    "eager_not_planned": (
        "Gradients are computed eagerly, which has no graph to plan. The run goes on, with nothing swapped.",
        "Put @tf.function on the training step, or compile with run_eagerly=False.",
    ),
    "seed_changed": (
        "A step was planned a second time, for other fetches or a larger batch. A seeded shuffle or sampler in one of"
        " its loops or functions cannot go on with stock's sequence, and gets a new seed.",
        "Fetch the same things in each step, and set SwapConfig.shapes.",
    ),
    "step_hidden": (
        "The model, or a batch of open shape, is inside a loop over a dataset within a tf.function.",
        "Take one batch for each call, or batch with drop_remainder=True.",
    ),
    "session_too_early": (
        "The session was made before mtflms was switched on, so it cannot run a plan.",
        "Import mtflms.tflms, or call mtflms.enable() or mtflms.rewrite, first.",
    ),
    "lms_knobs_replaced": ("IBM's hand-tuning arguments were given. The planner decides in their place.", ""),
    "lms_no_match": (
        "A scope or type given to IBM's classes matches no op of the step.",
        "Correct it, or take it out.",
    ),
    "untested_version": (
        "mtflms has not been tested on this TensorFlow. The run goes on.",
        "If it fails, install the version that the warning names.",
    ),
    "missing_symbol": (
        "The program uses a name of TensorFlow 1 that it was not given.",
        "Add --tf1, or replace the name.",
    ),
    "not_repeatable": (
        "The two runs of mtflms verify had other initial values or batches.",
        "Seed what the message names.",
    ),
    "unsupported_model": (
        "The other side of mtflms convert cannot express this architecture, or the setting that is named.",
        "Convert a model without it.",
    ),
    "conversion_differs": ("The converted model will not behave exactly like its source.", "The message says how."),
}


def entries() -> dict[str, tuple[str, str]]:
    """Each code's meaning and cure, in alphabetical order."""
    harmless = {
        rule.code: (f"Harmless. {rule.message}", "") for rule in RULES if rule.code and rule.severity == "harmless"
    }
    faults = {code: (meaning, FIXES[code]) for code, meaning in _FAULTS.items()}
    return dict(sorted((harmless | faults | _OTHERS).items()))


def render() -> str:
    return "\n".join(
        f"[{code}] {meaning}" + f"\n  fix: {cure}" * bool(cure) for code, (meaning, cure) in entries().items()
    )
