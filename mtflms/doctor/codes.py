"""The public codes: the usual cure for each, and which of them is only a consequence of which."""

from __future__ import annotations

import re
from collections.abc import Sequence

SWAP = "Train within the card's memory: mtflms t5 FLAGS, or mtflms.wrap_estimator(estimator). Or lower the batch size."
EXAMINE = "Run this on the machine that wrote the log: mtflms doctor"

FIXES = {
    "missing_cuda_libraries": EXAMINE,
    "no_driver": "Install the driver (Ubuntu: sudo ubuntu-drivers install && sudo reboot). "
    "Start a container with: docker run --gpus all. After a suspend: sudo rmmod nvidia_uvm; sudo modprobe nvidia_uvm",
    "driver_mismatch": "If the driver was updated since the last boot: sudo reboot. "
    "If not, install a newer one (Ubuntu: sudo ubuntu-drivers install).",
    "gpu_hidden": "unset CUDA_VISIBLE_DEVICES, or set it to a UUID that nvidia-smi -L lists.",
    "cpu_only_build": EXAMINE,
    "unsupported_gpu": "Install a TensorFlow that was built for this card's compute capability, or use another card. "
    "To compare the two: mtflms doctor",
    "gpu_busy": "Find who holds the card with nvidia-smi, and stop it; or choose a free one with CUDA_VISIBLE_DEVICES.",
    "op_on_cpu": "Give the op a type that has a GPU kernel, such as float32, or take it out of the GPU's device scope.",
    "mesh_device_missing": "Name only cards that exist, from 0: --gin_param=\"run.mesh_devices=['gpu:0']\"",
    "mesh_mismatch": "Give a mesh with one slice for each card, whose sizes divide the dimensions that they split. For "
    "one card: --gin_param=\"run.mesh_shape='model:1,batch:1'\" --gin_param=\"run.mesh_devices=['gpu:0']\"",
    "gin_unused_macro": "--gin_param=\"utils.run.batch_size=('tokens_per_batch', 2048)\"",
    "gin_stale_config": "Delete or rename that binding in a copy of the Gin file, or import the module that defines it "
    "with --module_import.",
    "device_oom": SWAP,
    "workspace_oom": "Leave room for the kernel's scratch space: lower the batch or the input's size, or "
    "SwapConfig.budget. If cuDNN could not start at all, in a run without mtflms: "
    "export TF_FORCE_GPU_ALLOW_GROWTH=true",
    "pinned_host_oom": "If the host has RAM to spare, raise the cap: export TF_GPU_HOST_MEM_LIMIT_IN_MB=MEBIBYTES "
    "(TF_CUDA_HOST_MEM_LIMIT_IN_MB before TensorFlow 1.14). If not, lower the batch or SwapConfig.host_budget.",
    "host_oom": "Lower the batch size and the input pipeline's buffers, or give the job more RAM.",
    "host_killed": "Give the job more RAM, or lower the batch size, the shuffle buffer or SwapConfig.host_budget. "
    "To confirm it: sudo dmesg -T | grep -i 'killed process'",
    "gpu_opened_early": "Choose the card before anything lists or opens devices, device_lib.list_local_devices() "
    "included. Or give each rank one card: CUDA_VISIBLE_DEVICES=$HOROVOD_LOCAL_RANK",
    "nothing_swapped": "Let mtflms find the step by its structure: mtflms run PROGRAM",
    "version_mismatch": "See which packages clash: mtflms doctor; pip check",
    "ptxas_failed": "Put a ptxas that knows the card first on PATH: conda install -c conda-forge cuda-nvcc. If it is "
    "there, it had no room to run: check free RAM, and df -h ${TMPDIR:-/tmp}",
    "gpu_fault": "To find the op: export CUDA_LAUNCH_BLOCKING=1. If it fails at random, suspect the card, its power or "
    "its driver: sudo dmesg -T | grep -i xid",
    "shm_too_small": "Start the container with docker run --shm-size=1g, or more; in Kubernetes, mount an emptyDir "
    "with medium: Memory on /dev/shm. To do without it, more slowly: export NCCL_SHM_DISABLE=1",
    "disk_full": "Free space, or keep fewer checkpoints. To see which disk it is: df -h . ${TMPDIR:-/tmp}; quota -s",
    "collective_failed": "Let NCCL say why: export NCCL_DEBUG=INFO. Across machines, name the network that joins them: "
    "export NCCL_SOCKET_IFNAME=INTERFACE",
    "ranks_stalled": "Read the missing rank's own output. Every rank must run the same collective ops, for the same "
    "number of steps. To fail and not hang: export HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=600",
    "nan_loss": "Lower the learning rate, and check the data for NaN and for labels out of range. To find the first "
    "bad op: tf.debugging.enable_check_numerics()",
    "killed": "Run the same command again to resume from the last checkpoint.",
    "crashed": "Read the lines before it. To see where Python was: export PYTHONFAULTHANDLER=1. To check the "
    "installation: mtflms doctor",
    "unexplained_error": "Read the quoted lines. If the log is cut short, give all of it, stderr included.",
}

NO_GPU = ("cpu_only_build", "no_driver", "driver_mismatch", "gpu_hidden", "missing_cuda_libraries", "unsupported_gpu")

# A code is a root cause only if none of those listed for it is in the log too. There is no cycle.
FOLLOWS_FROM = {
    "gpu_hidden": ("no_driver", "driver_mismatch"),
    "no_driver": ("driver_mismatch",),
    "missing_cuda_libraries": ("no_driver", "driver_mismatch", "gpu_hidden"),
    "no_gpu": NO_GPU,
    "gpu_busy": ("gpu_opened_early",),
    "op_on_cpu": (*NO_GPU, "mesh_device_missing"),
    "mesh_device_missing": NO_GPU,
    "device_oom": ("gpu_opened_early", "gpu_busy", "pinned_host_oom", "nothing_swapped", "gin_unused_macro"),
    "workspace_oom": (*NO_GPU, "gpu_busy", "device_oom", "version_mismatch", "nothing_swapped"),
    "host_oom": (*NO_GPU, "pinned_host_oom"),
    "host_killed": (*NO_GPU, "pinned_host_oom", "host_oom", "gin_unused_macro"),
    "gpu_fault": ("unsupported_gpu", "gpu_busy", "device_oom", "version_mismatch"),
    "ptxas_failed": ("disk_full", "host_oom"),
    "collective_failed": ("shm_too_small", "gpu_opened_early", "gpu_busy", "device_oom"),
    "ranks_stalled": ("shm_too_small", "collective_failed", "device_oom", "host_oom", "host_killed"),
    "nan_loss": ("unsupported_gpu",),
    "killed": ("ranks_stalled", "crashed"),
    "crashed": ("unsupported_gpu", "gpu_busy", "device_oom", "pinned_host_oom", "nan_loss"),
}

# These say how a run ended, and not why. Whoever saw it end, or has its exception, knows that better than its log does.
ENDINGS = ("crashed", "killed")


def install_cuda(libraries: Sequence[str]) -> str:
    """Returns the command that installs the CUDA release which these library files belong to."""
    names = " ".join(libraries).lower()
    if re.search(r"roc|hip|miopen", names):
        return (
            'Install the ROCm release that this TensorFlow was built for, then: export LD_LIBRARY_PATH="/opt/rocm/lib"'
        )
    runtime = re.search(r"(?:cudart|cublas(?:lt)?)(?:\.so\.|64_)(1\d|[7-9])\.?(\d?)", names)
    cudnn = re.search(r"cudnn\w*?(?:\.so\.|64_)(\d+)", names)
    if not runtime and not cudnn:
        return f'From TensorFlow 2.14 on: pip install "tensorflow[and-cuda]==YOUR_VERSION". {EXAMINE}'
    if (runtime and int(runtime[1]) >= 12) or (cudnn and int(cudnn[1]) >= 9):
        return "pip install \"tensorflow[and-cuda]==$(pip show tensorflow | sed -n 's/^Version: //p')\""
    packages = []
    if runtime:
        # Every CUDA 11 calls its runtime 11.0, and the first of them lacks libcusolver.so.11.
        release = "11.2" if runtime[1] == "11" else f"{runtime[1]}.{runtime[2] or 1}"
        packages.append(f"cudatoolkit={release}")
    packages.append(f"cudnn={cudnn[1]}" if cudnn else "cudnn")
    path = "" if ".dll" in names else ' && export LD_LIBRARY_PATH="$CONDA_PREFIX/lib:$LD_LIBRARY_PATH"'
    return f"conda install -c conda-forge {' '.join(packages)}{path}"
