"""Logs written for these tests: one or more for each rule, with the answer that each must get."""

NAME = "device: 0, name: {}, pci bus id: 0000:41:00.0, compute capability: 8.6"
GPU_0 = "/job:localhost/replica:0/task:0/device:GPU:0"


def created(megabytes=22302, card="NVIDIA GeForce RTX 3090"):
    return f"Created device {GPU_0} with {megabytes} MB memory:  -> {NAME.format(card)}\n"


def created_v1(megabytes, verb="Created"):
    return (
        f"{verb} TensorFlow device ({GPU_0} with {megabytes} MB memory) -> physical GPU ({NAME.format('Tesla K80')})\n"
    )


def oom(allocator="GPU_0_bfc", shape="64,512,768", dtype="float"):
    return f"OOM when allocating tensor with shape[{shape}] and type {dtype} on {GPU_0} by allocator {allocator}\n"


def not_loaded(library):
    return f"Could not load dynamic library '{library}'; dlerror: {library}: cannot open shared object file\n"


def refused(size):
    return f"failed to allocate {size} (73400320 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory\n"


GPU = created()
STEP = "INFO:tensorflow:global_step/sec: 3.71\n"
NO_DEVICE = "failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected\n"
SKIPPED = "Cannot dlopen some GPU libraries. Please check them.\nSkipping registering GPU devices...\n"
NO_RUNTIME = "Could not find cuda drivers on your machine, GPU will not be used.\n"
FULL = "Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.50GiB"
RETRY = FULL + ". The caller indicates that this is not a failure, but more memory may help.\n"
COLOCATED = "Failed to place the graph without changing the devices of some resources.\n"
PTX = "CUDA kernels will be jit-compiled from PTX, which could take 30 minutes or longer.\n"
IDLE_LMS = "INFO:tensorflow:[LMS][1] 0 tensors will be swapped out(in) to(from) the host\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "fit.py", line 9, in <module>\n'
STALE = "ValueError: No configurable matching 'old_schedule'.\n"
PINNED = "could not allocate pinned host memory of size: 8589934592\n"
TRAINING = GPU + STEP
BAR = " 40%|####      | 40/100 [00:08<00:12,  5.01it/s]\n"
CUDA_10 = "Successfully opened dynamic library libcudart.so.10.0\n"
BLAS_FAILED = "InternalError: Blas GEMM launch failed : m=64, n=8, k=2\n"
IGNORED = "Exception ignored in: <function Pool.__del__>\n" + TRACEBACK.replace("<module>", "__del__") + "OSError: 9"
STALL = "Tensors were submitted by some ranks and are waiting for remainder of ranks for over 60 seconds.\n"

# The rule's name: (the root cause or the verdict, logs).
BY_RULE = {
    "gpu_created": (
        "healthy",
        GPU + STEP,
        created_v1(10750) + STEP,
        created_v1(10750, "Creating") + STEP,
        "Creating TensorFlow device (/gpu:0) -> (device: 0, name: Tesla K40m)\n" + STEP,
    ),
    "gpu_listed": (
        "healthy",
        "Adding visible gpu devices: 0, 1\n" + STEP,
        "[PhysicalDevice(name='/physical_device:GPU:0', device_type='GPU')]\n" + STEP,
        "Num GPUs Available:  2\n" + STEP,
        "2 Physical GPUs, 2 Logical GPUs\n" + STEP,
        f"Device mapping:\n{GPU_0} -> device: 0, name: Tesla P4\n" + STEP,
    ),
    "software_cards": ("undetermined", "$ mtflms --softgpu 300MiB t5\n" + NO_RUNTIME),
    "gpu_at_work": ("undetermined", NO_RUNTIME + RETRY, NO_RUNTIME + "Loaded cuDNN version 8904"),
    "progress": (
        "healthy",
        GPU + FULL + " (rounded to 9)\n" + STEP,
        GPU + TRACEBACK + "loss = 2.5, step = 100",
        GPU + "Epoch: 0003 cost= 0.41",
        GPU + "step 200, training accuracy 0.92",
        GPU + "iter 7 perplexity 88.1",
        GPU + "step 90, duration = 0.08",
        GPU + "Loss for final step: 3.",
        GPU + "examples/sec: 0.05",
        GPU + "10 images/sec: 215",
        GPU + "Img/sec per GPU: 180",
        "mtflms: ok.",
        GPU + "  /device:GPU:0: measured peak 91 MiB",
    ),
    "finite_loss": ("healthy", GPU + "step 1 loss inf\nstep 2 loss 9.5"),
    "bar": ("undetermined", GPU + BAR),
    "named_bar": ("healthy", GPU + "Epoch 2:" + BAR),
    "kernel_ran": (
        "healthy",
        GPU + "Loaded cuDNN version 8904\n" + BAR,
        GPU + "Successfully opened dynamic library libcublas.so.11\n" + BAR,
        GPU + "successfully opened CUDA library libcudnn.so.8\n" + BAR,
    ),
    "interrupted": ("healthy", TRAINING + "^C" + TRACEBACK + "KeyboardInterrupt"),
    "driver_agrees": ("undetermined", "kernel version seems to match DSO: 535.54.3"),
    "lms_swapped": ("healthy", GPU + IDLE_LMS + "[LMS][1] 310 tensors will be swapped out\n" + STEP),
    "default_batch": ("undetermined", "INFO:tensorflow:batch_size=2048"),
    "libraries_skipped": ("missing_cuda_libraries", SKIPPED),
    "library_named": (
        "missing_cuda_libraries",
        not_loaded("libcudnn.so.8"),
        not_loaded("cublas64_11.dll"),
        "Could not dlopen library 'libcufft.so.10.0'",
        "Couldn't open CUDA library libMIOpen.so. LD_LIBRARY_PATH:",
    ),
    "library_fatal": (
        "missing_cuda_libraries",
        TRACEBACK + "ImportError: libcublas.so.9.0: cannot open shared object file",
        GPU + "Could not load library libcudnn_ops_infer.so.8. Error: no such file",
        GPU + "Could not locate zlibwapi.dll.",
        GPU + "Unable to load any of {libcudnn_graph.so.9.1, libcudnn_graph.so}",
        "train: error while loading shared libraries: libnccl.so.2: cannot open",
    ),
    "libdevice": ("missing_cuda_libraries", GPU + "libdevice not found at ./libdevice.10.bc"),
    "runtime_absent": ("missing_cuda_libraries", NO_RUNTIME),
    "no_kernel_driver": ("no_driver", NO_DEVICE + "kernel driver does not appear to be running on this host (n7)"),
    "no_libcuda": (
        "no_driver",
        not_loaded("libcuda.so.1"),
        "Could not dlopen library 'nvcuda.dll'",
        "Couldn't open CUDA library libcuda.so.1. LD_LIBRARY_PATH:",
        "ImportError: libcuda.so.1: cannot open shared object file",
        "failed call to cuInit: INTERNAL: CUDA error: Failed call to cuInit: UNKNOWN ERROR (303)",
        "failed call to cuInit: CUresult(-1)",
    ),
    "driver_stuck": ("no_driver", "failed call to cuInit: CUDA_ERROR_UNKNOWN\nkernel version seems to match DSO: 5"),
    "driver_too_old": ("driver_mismatch", "Status: CUDA driver version is insufficient for CUDA runtime version"),
    "driver_halves_differ": (
        "driver_mismatch",
        NO_DEVICE + "kernel version 470.1 does not match DSO version 535.2",
        "failed call to cuInit: CUDA_ERROR_NOT_FOUND: named symbol not found",
    ),
    "hidden": ("gpu_hidden", NO_DEVICE + "kernel version seems to match DSO: 535.54.3"),
    "hidden_outright": ("gpu_hidden", "CUDA_VISIBLE_DEVICES is set to -1 - this hides all GPUs from CUDA"),
    "no_device": ("undetermined", NO_DEVICE, GPU + "Num GPUs Available:  0"),
    "cpu_wheel": ("cpu_only_build", "Built with CUDA: False", ">>> tf.test.is_built_with_cuda()\nFalse"),
    "card_ignored": ("unsupported_gpu", "Ignoring visible gpu device (device: 0, name: GRID K520)"),
    "card_too_new": ("unsupported_gpu", PTX, PTX + GPU),
    "no_kernel_image": ("unsupported_gpu", PTX + GPU + "Status: device kernel image is invalid"),
    "cramped": ("gpu_busy", created(213), created(0), created_v1(87), created_v1(87, "Creating")),
    "small_share": (
        "gpu_busy",
        created(3117, "NVIDIA A100-SXM4-40GB") + oom(),
        created_v1(1411) + oom(),
        created_v1(300, "Creating") + oom(),
    ),
    "mostly_taken": ("gpu_busy", "totalMemory: 11.17GiB freeMemory: 412.06MiB\n" + oom()),
    "first_allocation": ("gpu_busy", "(device: 1, name: K40, pci bus id: 0000:05:00.0)\n" + refused("70.00M")),
    "no_context": ("gpu_busy", "failed call to cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY"),
    "backed_off": ("healthy", GPU + refused("21.7G") + STEP),
    "colocated_on_cpu": ("op_on_cpu", GPU + COLOCATED),
    "cannot_assign": ("op_on_cpu", GPU + "InvalidArgumentError: Cannot assign a device for operation lookup/Gather"),
    "no_such_card": (
        "mesh_device_missing",
        "Cannot assign a device for operation w: it was explicitly assigned to /device:GPU:2 but available devices "
        f"are [ /job:localhost/replica:0/task:0/device:CPU:0, {GPU_0} ]",
        "However this machine only has: ['/cpu:0', '/gpu:0'].",
    ),
    "mesh_size": (
        "mesh_mismatch",
        "ValueError: Argument not a list with same length as devices arg=[0, 1] devices=['gpu:0']",
        "RuntimeError: Required bindings for `tpu_mesh_shape` not provided in config: ['tpu_topology']",
    ),
    "mesh_divides": ("mesh_mismatch", "ValueError: Tensor dimension size not divisible by mesh dimension size"),
    "batch_macro": ("gin_unused_macro", '$ t5 --gin_param="batch_size = 4"\nINFO:tensorflow:batch_size=2048\n' + oom()),
    "stale_binding": ("gin_stale_config", STALE),
    "oom": ("device_oom", GPU + oom(), "ResourceExhaustedError: failed to allocate memory [Op:AddV2]"),
    "allocator_full": ("device_oom", GPU + FULL + ".  Current allocation summary follows."),
    "allocator_dump": (
        "device_oom",
        "InUse  at 7f3a00000100 of size 512 next 4",
        "Bin (512): Total Chunks: 3, Chunks in use: 3. 1.5KiB allocated for chunks.",
    ),
    "small_refusal": (
        "device_oom",
        refused("70.00M") + "failed to create cublas handle: CUBLAS_STATUS_NOT_INITIALIZED",
    ),
    "no_algorithm": ("workspace_oom", GPU + RETRY + "NotFoundError: No algorithm worked!"),
    "scratch": ("workspace_oom", GPU + FULL + " (rounded to 9)\n" + oom(shape="1610612736", dtype="uint8")),
    "no_handle": ("workspace_oom", GPU + "Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR"),
    "pinned": (
        "pinned_host_oom",
        "failed to alloc 4096 bytes on host: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        oom("gpu_host_bfc"),
        "Allocator (cuda_host_bfc) ran out of memory trying to allocate 2.0GiB (rounded to 2147483648)",
    ),
    "host_full": (
        "host_oom",
        oom("cpu"),
        FULL.replace("GPU_0_bfc", "mklcpu") + " (rounded to 9)",
        TRACEBACK + "MemoryError",
    ),
    "killed": (
        "host_killed",
        GPU + STEP + "Killed\n$ ",
        "3/90 [>....] - 4s/step - loss: 1.9Killed",
        "job.sh: line 4: 9120 Killed                  python fit.py\ndone",
        "saving the first checkpoint Killed",
        "trainer_1 exited with code 137",
        "rank 0 exited on signal 9 (Killed).",
    ),
    "oom_killer": (
        "host_killed",
        "Reason: OOMKilled",
        "Out of memory: Killed process 9120 (python)",
        "Exceeded job memory limit\n*** JOB 7 CANCELLED AT 2024-05-06T07:08:09 ***",
    ),
    "opened_early": ("gpu_opened_early", GPU + "TensorFlow device (GPU:0) is being mapped to multiple CUDA devices"),
    "lms_idle": ("nothing_swapped", IDLE_LMS + GPU + STEP),
    "no_ibm_patch": ("version_mismatch", "module 'tensorflow.config.experimental' has no attribute 'set_lms_enabled'"),
    "mesh_tf_import": ("version_mismatch", "module 'ops' has no attribute 'register_tensor_conversion_function'"),
    "no_estimator": ("version_mismatch", "ImportError: cannot import name 'estimator' from 'tensorflow'"),
    "other_api": (
        "version_mismatch",
        "AttributeError: module 'tensorflow' has no attribute 'Session'",
        "ModuleNotFoundError: No module named 'mesh_tensorflow.auto_mtf'",
        "ImportError: cannot import name 'dtensor' from 'tensorflow.compat.v2.experimental'",
    ),
    "binary_clash": (
        "version_mismatch",
        "_ops.so: undefined symbol: _ZN10tensorflow8OpKernelD2Ev",
        "TypeError: Descriptors cannot not be created directly.",
        "Loaded runtime CuDNN library: 8.0.5 but source was compiled with: 8.1.0.\nFailed to get convolution algorithm",
    ),
    "libraries_mixed": (
        "version_mismatch",
        GPU + "Could not load library libcudnn_cnn_train.so.8. Error: /opt/libcudnn_ops.so.8: undefined symbol: _Z3f",
    ),
    "own_error": (
        "gpu_hidden",
        "mtflms: [gpu_hidden] No card is named.\n  fix: Name one.",
        "mtflms: the run died.\nRoot cause\n  [gpu_hidden] No card is named.",
        "mtflms: [no_gpu] There is no usable GPU, because of gpu_hidden.",
    ),
    "capability": ("undetermined", GPU, "name: Tesla T4 major: 7 minor: 5"),
    "cuda_release": ("undetermined", CUDA_10, "successfully opened CUDA library cublas64_90.dll"),
    "cuda_too_old": ("unsupported_gpu", CUDA_10 + GPU, CUDA_10 + "name: A100 major: 8 minor: 0"),
    "kernel_failed_on_new_card": (
        "unsupported_gpu",
        CUDA_10 + TRAINING + BLAS_FAILED,
        CUDA_10 + TRAINING + "step 2 loss nan",
    ),
    "driver_compiles": ("undetermined", GPU + "Couldn't invoke ptxas\nRelying on driver to perform ptx compilation."),
    "ptxas_fatal": ("ptxas_failed", GPU + "ptxas returned an error during compilation of ptx to sass\nAborted"),
    "ptxas_unusable": ("ptxas_failed", GPU + TRACEBACK + "InternalError: Failed to launch ptxas"),
    "kernel_fault": ("gpu_fault", TRAINING + "failed to query event: CUDA_ERROR_ILLEGAL_ADDRESS\nAborted"),
    "shm_full": (
        "shm_too_small",
        GPU + "NCCL WARN Call to posix_fallocate failed : No space left on device\nncclCommInitRank failed",
    ),
    "no_space": ("disk_full", TRAINING + TRACEBACK + "OSError: [Errno 28] No space left on device"),
    "nccl": ("collective_failed", GPU + TRACEBACK + "UnknownError: ncclCommInitRank failed: internal error"),
    "stall": ("ranks_stalled", TRAINING + STALL, TRAINING + STALL + "Terminated"),
    "missing_ranks": ("ranks_stalled", GPU + "HorovodAllreduce_w_0 [missing ranks: 2, 3]"),
    "diverged": (
        "nan_loss",
        TRAINING + "9/9 - 4s/step - loss: nan - val_loss: 0.6931\n" + STEP,
        TRAINING + TRACEBACK + "NanLossDuringTrainingError: NaN loss during training.",
    ),
    "time_limit": ("killed", TRAINING + "*** JOB 7 CANCELLED AT 2024-05-06T07:08:09 DUE TO TIME LIMIT ***\nKilled"),
    "cancelled": ("killed", TRAINING + "*** JOB 7 ON n1 CANCELLED AT 2024-05-06T07:08:09 ***"),
    "terminated": ("killed", TRAINING + "trainer_1 exited with code 143", TRAINING + "exited on signal 15"),
    "aborted": (
        "crashed",
        TRAINING + "Process finished with exit code -1073741819",
        TRAINING + "(0xC0000409)",
        TRAINING + "terminate called without an active exception",
        TRAINING + "rank 1 exited on signal 11",
    ),
    "crash": (
        "undetermined",
        TRAINING + TRACEBACK,
        TRAINING + TRACEBACK + "KeyError: 7\n" + IGNORED,
        TRAINING + "tensorflow.python.framework.errors_impl.DataLossError: bad",
        TRAINING + "BaseCollectiveExecutor::StartAbort Internal: lost",
        TRAINING + "OP_REQUIRES failed at save_op.cc:9 : Not found",
    ),
    "large_allocation": ("healthy", GPU + "Allocation of 900000000 exceeds 10% of free system memory.\n" + STEP),
    "not_on_tpu": ("healthy", TRAINING + "INFO:tensorflow:Running train on CPU"),
    "allocator_retry": (
        "healthy",
        GPU + RETRY + STEP,
        GPU + RETRY.replace("GiB.", "GiB with freed_by_count=0.") + STEP,
    ),
    "factory_registered": (
        "healthy",
        "E Unable to register cuDNN factory: Attempting to register factory\n" + TRAINING,
    ),
    "numa": ("healthy", GPU + "successful NUMA node read from SysFS had negative value (-1)\n" + STEP),
    "tensorrt": ("healthy", not_loaded("libnvinfer.so.7") + "Cannot dlopen some TensorRT libraries.\n" + TRAINING),
    "profiler_library": ("healthy", *(not_loaded(name) + TRAINING for name in ("libcupti.so.11.2", "cupti64_112.dll"))),
    "cpu_instructions": ("undetermined", "This TensorFlow binary is optimized to use available CPU instructions"),
    "xla_host": ("undetermined", "XLA service 0x55d0 initialized for platform Host"),
    "card_found": ("undetermined", "Found device 0 with properties:"),
    "xla_gpu": ("undetermined", "[PhysicalDevice(name='/physical_device:XLA_GPU:0', device_type='XLA_GPU')]"),
}

EXAMPLES = [(name, answer, log) for name, (answer, *logs) in BY_RULE.items() for log in logs]


def answer_of(diagnosis):
    """The root causes' codes, or the verdict if there is none."""
    return ",".join(finding.code for finding in diagnosis.root_causes) or diagnosis.verdict
