"""The rules for reading a log, with those of `progress` and `deaths`. Each code is in `catalogue` too."""

from __future__ import annotations

import re
from collections.abc import Callable

from mtflms.doctor import deaths, progress
from mtflms.doctor.codes import EXAMINE
from mtflms.doctor.missing_library import absent, cure
from mtflms.doctor.scan import Rule, Sign, fact

_SIZE = r"[\d.]{1,12}[kmgt]?i?b"
_GPU_LIBRARY = r"(?:lib(?:cu(?!da\.|pti)|nccl|nvrtc|nvjitlink|roc|hip|miopen)\w{0,30}\.so|cu(?!pti)\w{1,30}\.dll)"
_LIBRARY = absent(_GPU_LIBRARY)
_DRIVER_LIBRARY = r"(libcuda\.so(?:\.1)?|nvcuda\.dll|libamdhip64\.so|libhip_hcc\.so)"
_MEGABYTES = r"[\w/:(]{0,80}?gpu:\d+with(\d{1,7})mbmemory"
_CARD_NAME = r"(?:[:)]->(?:physicalgpu\()?device:\d+,name:([^,]{0,50}))?"
_BY_ALLOCATOR = r"withshape\[[\d,]*\]andtype\w{1,30}?on[\w/:]{1,90}?byallocator"
_HOST_POOL = r"(?:gpu|cuda|rocm)_host_bfc"
_CUINIT = r":(?:internal:)?(?:cudaerror:)?(?:failedcalltocuinit:)?"
_SMALL_REFUSAL = r"[\d.]{1,8}[km](?:ib)?\(\d+bytes\)fromdevice:"
_PACKAGES = r"(?:tensorflow|mesh_tensorflow|t5|seqio|keras)"
_CRAMPED_MB = 1000  # Less than TensorFlow gets on an idle card, but for software, embedded and 1 GB ones.
_SMALL_CARDS = r"soft|tegra|xavier|orin|gt\d|gtx[4-7][0-5]0|\d{3}m|nvs|quadrok[46]\d0$"
_NOT_THE_RETRY = r"(?:\(|\.?(?!th|wi|[tw]$)[^.])"  # The harmless line goes on with "The caller" or "with freed_by".


def _is_chosen(megabytes: int) -> bool:
    """A round figure is a limit that the program set."""
    return megabytes > 0 and (megabytes % 100 == 0 or megabytes % 128 == 0)


def _cramped(megabytes: str, name: str) -> bool:
    if re.search(_SMALL_CARDS, name) or (not int(megabytes) and not name):  # A pluggable device reports 0 MB.
        return False
    return int(megabytes) < _CRAMPED_MB and not _is_chosen(int(megabytes))


def _share_of_large_card(megabytes: str, name: str) -> bool:
    stated = re.search(r"-(\d\d)gb", name)
    large = re.search(r"tesla|[avh]100|a10|a[456]000|titan|[1-5]0[89]0", name) and "mig" not in name
    card_mb = 1024 * (int(stated[1]) if stated and large else 8 if large else 0)
    return int(megabytes) < card_mb / 3 and (int(megabytes) < _CRAMPED_MB or not _is_chosen(int(megabytes)))


def _mostly_taken(total: str, free: str, unit: str) -> bool:
    return float(free) / (1 if unit == "g" else 1024) < float(total) / 5


def _created(when: Callable[[str, str], bool]) -> tuple[Sign, ...]:
    phrases = ("Created device", "Created TensorFlow device", "Creating TensorFlow device")
    return tuple(Sign(phrase, _MEGABYTES + _CARD_NAME, when=when) for phrase in phrases)


def _harmless(name: str, message: str, *signs: Sign) -> Rule:
    return Rule(name, name, "harmless", message, signs)


GPU_SEEN = ("gpu_created", "gpu_listed")
_GPU_USED = (*GPU_SEEN, "gpu_at_work")
# Not a phrase: a GPU is created and training then makes progress, so what failed before was an earlier run.
NEW_RUN = "new_run"
PROCESS_START = "cpu_instructions"  # Each process prints one of these lines, once, before its first step.

# fmt: off
RULES = (
    fact("gpu_created", Sign("Created device", r"/(?:job|device:gpu)"), Sign("Created TensorFlow device"),
          Sign("Creating TensorFlow device")),
    fact("gpu_listed",
          Sign("Adding visible gpu devices:", r"\d(?!\d{3}-)"),
          Sign("PhysicalDevice(name='/physical_device:GPU:"),
          Sign("LogicalDevice(name='/device:GPU:"),
          Sign("device_type: \"GPU\" memory_limit"),
          Sign("Num GPUs Available:", r"[1-9](?!\d{3}-)"),
          Sign("Physical GPUs,", r"[1-9]\d?logicalgpu"),
          Sign("Found GPU at: /device:GPU:"), Sign("-> device:", r"\d+,name:"),
          Sign("mtflms: ok.")),
    fact("software_cards", Sign("--softgpu")),
    fact("gpu_at_work", Sign("Allocator (GPU_", r"\d"), Sign("Loaded cuDNN version")),
    *progress.FACTS,
    fact("interrupted", Sign("KeyboardInterrupt")),
    fact("driver_agrees", Sign("kernel version seems to match DSO")),
    fact("lms_swapped",
          Sign("tensors will be swapped", r"(?<=\d\dtensorswillbeswapped)|(?<=[1-9]tensorswillbeswapped)")),
    fact("default_batch", Sign("tensorflow:batch_size=2048")),

    Rule("libraries_skipped", "missing_cuda_libraries", "cause",
         "TensorFlow could not load its CUDA libraries, so it skipped the GPU and went on with the CPU.",
         (Sign("Cannot dlopen some GPU"), Sign("Skipping registering GPU devices")),
         cure, overruled_by=GPU_SEEN),
    Rule("library_named", "missing_cuda_libraries", "cause", "The loader does not find {}.",
         (Sign("Could not load dynamic library", _LIBRARY), Sign("Could not dlopen library", _LIBRARY),
          Sign("Couldn't open CUDA library", _LIBRARY)),
         cure, overruled_by=_GPU_USED, weak=True),
    Rule("library_fatal", "missing_cuda_libraries", "fatal", "The run stopped for want of {}.",
         (Sign("ImportError:", r"(?:couldnotfind)?" + _LIBRARY), Sign("Could not load library", _LIBRARY),
          Sign("Could not locate", r"(zlibwapi\.dll|cu\w{1,30}\.dll)"), Sign("Unable to load any of {", _LIBRARY),
          Sign("error while loading shared libraries:", _LIBRARY)),
         cure, unless=("libraries_mixed",)),
    Rule("libdevice", "missing_cuda_libraries", "fatal", "XLA does not find CUDA's libdevice file.",
         (Sign("libdevice not found at"),),
         "export XLA_FLAGS=--xla_gpu_cuda_data_dir=FOLDER, with the folder that holds nvvm/libdevice",
         overruled_by=("progress",)),
    Rule("runtime_absent", "missing_cuda_libraries", "cause",
         "The CUDA runtime library was not found. The line says 'drivers', but means the runtime.",
         (Sign("Could not find cuda drivers on your machine"),),
         cure, unless=("software_cards",), overruled_by=_GPU_USED, overruled_to="harmless", weak=True),

    Rule("no_kernel_driver", "no_driver", "cause", "No NVIDIA kernel driver is running, or this container has no card.",
         (Sign("kernel driver does not appear to be running"), Sign("/dev/nvidia0 does not exist"),
          Sign("couldn't communicate with the NVIDIA driver"), Sign("The NVIDIA Driver was not detected")),
         overruled_by=GPU_SEEN),
    Rule("no_libcuda", "no_driver", "cause", "The driver's library, libcuda, is missing or is only a stub.",
         (Sign("Could not load dynamic library", _DRIVER_LIBRARY), Sign("Could not dlopen library", _DRIVER_LIBRARY),
          Sign("Couldn't open CUDA library", _DRIVER_LIBRARY),
          Sign("ImportError:", "(?:couldnotfind)?" + _DRIVER_LIBRARY), Sign("libcuda.so.1: cannot open"),
          Sign("failed call to cuInit", _CUINIT + r"(?:unknownerror|curesult)\((?:303|34|-1)\)"),
          Sign("CUDA_ERROR_STUB_LIBRARY"), Sign("was unable to find libcuda.so DSO")),
         overruled_by=GPU_SEEN),
    Rule("driver_stuck", "no_driver", "cause",
         "The driver is installed but does not start. Often nvidia_uvm is not loaded, or broke in a suspend.",
         (Sign("failed call to cuInit", _CUINIT + r"(?:cuda_error_unknown|unknownerror\(999\))"),),
         "sudo rmmod nvidia_uvm; sudo modprobe nvidia_uvm. If that fails: sudo reboot", overruled_by=GPU_SEEN),
    Rule("driver_too_old", "driver_mismatch", "fatal", "The driver is older than the CUDA runtime of this TensorFlow.",
         (Sign("driver version is insufficient"), Sign("cudaErrorInsufficientDriver"),
          Sign("CUDA_ERROR_UNSUPPORTED_PTX_VERSION"), Sign("PTX was compiled with an unsupported toolchain")),
         "Install a newer driver (Ubuntu: sudo ubuntu-drivers install) and reboot, or a TensorFlow for an older CUDA.",
         unless=("no_kernel_driver", "no_libcuda")),  # With no driver at all, the runtime says the same.
    Rule("driver_halves_differ", "driver_mismatch", "cause", "The kernel driver and libcuda are of different versions.",
         (Sign("does not match DSO version"), Sign("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
          Sign("CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE"), Sign("Driver/library version mismatch"),
          Sign("failed call to cuInit", _CUINIT + "cuda_error_not_found")),
         overruled_by=GPU_SEEN),
    Rule("hidden", "gpu_hidden", "cause", "The driver works, but CUDA_VISIBLE_DEVICES names no real card.",
         (Sign("CUDA_ERROR_NO_DEVICE"),), needs=("driver_agrees",), overruled_by=GPU_SEEN),
    Rule("hidden_outright", "gpu_hidden", "cause", "CUDA_VISIBLE_DEVICES hides every card.",
         (Sign("this hides all GPUs from CUDA"),), overruled_by=GPU_SEEN),
    Rule("no_device", "no_gpu", "warning",
         "TensorFlow found no GPU, and the log does not say why. The card may be hidden, or the driver absent.",
         (Sign("failed call to cuInit"), Sign("Num GPUs Available:", "0"), Sign("no CUDA-capable device is detected"),
          Sign("no ROCm-capable device is detected"), Sign("hipErrorNoDevice"), Sign("GPU device not found")),
         EXAMINE, overruled_by=GPU_SEEN),
    Rule("cpu_wheel", "cpu_only_build", "cause", "This TensorFlow was built without GPU support.",
         (Sign("built with CUDA", r"[:?=]?false"), Sign("is_built_with_cuda()", r"[:=]?false")),
         overruled_by=GPU_SEEN),
    Rule("card_ignored", "unsupported_gpu", "cause", "TensorFlow ignored a card that this build does not support.",
         (Sign("Ignoring visible gpu device"), Sign("Ignoring gpu device")), overruled_by=GPU_SEEN),
    Rule("card_too_new", "unsupported_gpu", "cause",
         "The card is newer than this build's kernels, so the driver compiles them first, which can take half an hour.",
         (Sign("was not built with CUDA kernel binaries"), Sign("jit-compiled from PTX")), overruled_by=("progress",)),
    Rule("no_kernel_image", "unsupported_gpu", "fatal", "This build has no kernels that the card can run.",
         (Sign("kernel image is invalid"), Sign("no kernel image is available"), Sign("CUDA_ERROR_NO_BINARY_FOR_GPU"),
          Sign("CUDA_ERROR_INVALID_PTX"), Sign("hipErrorNoBinaryForGpu"))),

    Rule("cramped", "gpu_busy", "cause", "TensorFlow got only {} MB of the card: another process holds the rest.",
         _created(_cramped)),
    Rule("small_share", "gpu_busy", "cause",
         "TensorFlow got {} MB, a small part of this card. Another process may hold the rest.",
         _created(_share_of_large_card), needs=("oom", "allocator_full", "no_handle", "no_algorithm"),
         unless=("cramped",)),
    Rule("mostly_taken", "gpu_busy", "cause", "Most of the card's memory was taken before TensorFlow started.",
         (Sign("totalMemory:", r"(\d{1,3}\.\d\d)gibfreememory:(\d{1,4}\.\d\d)([mg])ib", when=_mostly_taken),),
         needs=("oom", "allocator_full", "no_handle", "no_algorithm", "backed_off")),
    Rule("first_allocation", "gpu_busy", "cause", "The card refused TensorFlow's first allocation, which was small.",
         (Sign("pci bus id:", rf"[\w:.,]{{1,50}}\)[^()]{{0,100}}?failedtoallocate{_SMALL_REFUSAL}"),),
         overruled_by=("progress",)),
    Rule("no_context", "gpu_busy", "fatal", "The card had no room for this process, or is reserved by another.",
         (Sign("cuDevicePrimaryCtxRetain:", r"cuda_error_(?:out_of_memory|invalid_device|device_unavailable)"),
          Sign("failed. Status: out of memory"), Sign("devices are busy or unavailable"),
          Sign("is/are busy or unavailable"))),
    Rule("backed_off", "gpu_busy", "warning",
         "The driver refused an allocation, and TensorFlow asked for less. Something else uses the card's memory.",
         (Sign("bytes) from device: CUDA_ERROR_OUT_OF_MEMORY"),)),

    Rule("colocated_on_cpu", "op_on_cpu", "cause", "Ops that asked for the GPU were placed on the CPU.",
         (Sign("Failed to place the graph without changing the devices"), Sign("supported_device_types_=[CPU]"))),
    Rule("cannot_assign", "op_on_cpu", "fatal", "An op that is pinned to the GPU cannot run there.",
         (Sign("Cannot assign a device", r"foroperation|tonode"), Sign("no supported kernel for GPU devices"))),
    Rule("no_such_card", "mesh_device_missing", "fatal", "The program names a card that the machine does not have.",
         (Sign("was explicitly assigned to", r"[\w/:]{0,60}gpu:[1-9]\d?butavailabledevicesare\[[^\]]{0,600}?:gpu:0"),
          Sign("listed an invalid GPU id"), Sign("However this machine only has:", r"[^\]]{0,300}?/gpu:0"))),
    Rule("mesh_size", "mesh_mismatch", "fatal", "The mesh has another number of slices than there are devices.",
         (Sign("not a list with same length as devices"), Sign("physical and logical shapes must have the same"),
          Sign("Required bindings for", "tpu_mesh_shape"))),
    Rule("mesh_divides", "mesh_mismatch", "fatal", "A tensor's dimension does not divide by the mesh's.",
         (Sign("not divisible by mesh dimension"),)),
    Rule("batch_macro", "gin_unused_macro", "cause",
         "--gin_param=batch_size={} defines a macro that nothing reads, and the batch stayed at 2048.",
         (Sign("--gin_param", r"=?batch_size=(?!2048)(\d{1,9})"),), needs=("default_batch",)),
    Rule("stale_binding", "gin_stale_config", "fatal", "A Gin file names a configurable or a parameter that is gone.",
         (Sign("No configurable matching"), Sign("doesn't have a parameter named"))),

    Rule("oom", "device_oom", "fatal", "The card's memory is full.",
         (Sign("OOM when allocating tensor",
               rf"(?!{_BY_ALLOCATOR}(?:{_HOST_POOL}|cpu|mklcpu))(?!withshape\[\d+\]andtypeuint8)"),
          Sign("Dst tensor is not initialized"),
          Sign("Out of memory while trying to allocate"), Sign("failed to allocate memory", r"\[(?:op:|\[)"))),
    Rule("allocator_full", "device_oom", "cause", "The card's allocator ran out of memory.",
         (Sign("Allocator (GPU_", rf"\d+_bfc\)ranoutofmemorytryingtoallocate{_SIZE}{_NOT_THE_RETRY}"),),
         unless=("no_algorithm", "scratch"), overruled_by=("progress",)),
    Rule("allocator_dump", "device_oom", "cause", "An allocator listed its chunks, which it does when it is full.",
         (Sign("Chunks in use:", r"\d+\.?" + _SIZE + "allocated"), Sign("InUse at", r"[\dxa-f]{6,18}ofsize"),
          Sign("Sum Total of in-use chunks")),
         unless=("oom", "allocator_full", "no_algorithm", "scratch", "pinned", "host_full"),
         overruled_by=("progress",)),
    Rule("small_refusal", "device_oom", "cause", "The driver refused even a small allocation on the card.",
         (Sign("failed to allocate", _SMALL_REFUSAL), Sign("CUBLAS_STATUS_ALLOC_FAILED")),
         unless=("no_algorithm", "no_handle"), overruled_by=("progress",)),
    Rule("no_algorithm", "workspace_oom", "fatal", "No convolution algorithm found room for its scratch space.",
         (Sign("Failed to find conv algorithm"), Sign("Failed to get convolution algorithm"),
          Sign("No algorithm worked"), Sign("Unable to find a suitable algorithm"))),
    Rule("scratch", "workspace_oom", "fatal", "A kernel's scratch space did not fit on the card.",
         (Sign("OOM when allocating tensor", r"withshape\[\d+\]andtypeuint8"),), overruled_by=("progress",)),
    Rule("no_handle", "workspace_oom", "fatal", "cuDNN could not start, most often because the card has no room left.",
         (Sign("Could not create cudnn handle:", r"cudnn_status_(?:internal_error|alloc_failed)"),)),
    Rule("pinned", "pinned_host_oom", "cause", "Page-locked host memory ran out. The card's memory is not at fault.",
         (Sign("could not allocate pinned host memory"), Sign("bytes on host:"),
          Sign("OOM when allocating tensor", _BY_ALLOCATOR + _HOST_POOL),
          Sign("_host_bfc) ran out of memory", rf"tryingtoallocate{_SIZE}{_NOT_THE_RETRY}"))),
    Rule("host_full", "host_oom", "fatal", "The host refused to allocate more RAM.",
         (Sign("OOM when allocating tensor", _BY_ALLOCATOR + "(?:cpu|mklcpu)"), Sign("std::bad_alloc"),
          Sign("Allocator (mklcpu) ran out of memory", rf"tryingtoallocate{_SIZE}{_NOT_THE_RETRY}"),
          Sign("MemoryError", line=r"(?<![A-Za-z])(?:_Array)?MemoryError(?::|\s*$)"))),
    Rule("killed", "host_killed", "fatal",
         "The process was killed from outside, as the kernel does when the host's RAM runs out.",
         (Sign("Killed", line=r"(?<![a-z] )Killed[\s`]*(?:$|\\n|\(\w+\) |[\w-]+@)"),
          Sign("Killed", line=r"(?:\d|\]\+?) +[Kk]illed(?:  | \S*python)|zsh: killed"),
          Sign("Killed", "$", line=r"Killed\s*$"),
          Sign("exit", r"(?:ed)?(?:with)?_?(?:code|status)?[:=(]?(?:137|-9)(?!\d(?!\d{3}-))"),
          Sign("signal 9", line=r"signal 9(?: \(|: SIGKILL)")),
         unless=("time_limit", "cancelled"), overruled_by=("progress",)),
    Rule("oom_killer", "host_killed", "fatal", "The kernel or the scheduler ended the run for the RAM that it took.",
         (Sign("OOMKilled", "(?!:false)"), Sign("Out of memory: Kill", "(?:ed)?process"), Sign("oom-kill event"),
          Sign("oom_kill event"), Sign("Exceeded job memory limit"), Sign("TERM_MEMLIMIT"),
          Sign("after using all available RAM")),
         overruled_by=("progress",)),

    Rule("opened_early", "gpu_opened_early", "fatal", "Something opened the cards before this process chose its own.",
         (Sign("is being mapped to multiple"), Sign("Invalid device ordinal"),
          Sign("devices cannot be modified after being initialized"))),
    Rule("lms_idle", "nothing_swapped", "cause", "IBM's Large Model Support was on, and swapped nothing.",
         (Sign("0 tensors will be swapped", r"(?<!\d0tensorswillbeswapped)"), Sign("LMS is not necessary"),
          Sign("LMS is disabled and will not modify"), Sign("No operations were found in starting scope"),
          Sign("No operations were found with optimizer scope"), Sign("No starting operation was found")),
         overruled_by=("lms_swapped",)),
    Rule("no_ibm_patch", "version_mismatch", "fatal", "The program wants the TensorFlow that IBM patched for LMS.",
         (Sign("has no attribute", r"(?:set_|get_)?lms_enabled"), Sign("has no \"lms_enabled\" field"),
          Sign("no field \"lms_enabled\""), Sign("AttributeError: lms_enabled")),
         "Run it unchanged: mtflms run PROGRAM"),
    Rule("mesh_tf_import", "version_mismatch", "fatal", "Mesh TF uses a private name that TensorFlow 2.13 dropped.",
         (Sign("has no attribute 'register_tensor_conversion_function'"),
          Sign("cannot import name 'register_tensor_conversion_function'")),
         "Start the run with mtflms t5, or call mtflms.compat.install() before importing mesh_tensorflow."),
    Rule("no_estimator", "version_mismatch", "fatal", "Estimator is missing, or belongs to another TensorFlow.",
         (Sign("cannot import name 'estimator"), Sign("has no attribute 'estimator'"),
          Sign("No module named 'tensorflow_estimator"), Sign("No module named 'tensorflow.python.estimator")),
         'pip install "tensorflow-estimator==2.15.*". From TensorFlow 2.16 on, also start it with mtflms run.'),
    Rule("other_api", "version_mismatch", "fatal", "The program needs another version of TensorFlow or its peers.",
         (Sign("AttributeError: module 'tensorflow", r"[\w.]{0,60}?hasnoattribute"),
          Sign("Error: No module named", rf"{_PACKAGES}\."),
          Sign("cannot import name", rf"\w{{1,60}}?from{_PACKAGES}[.(]")),
         "Install the versions that it was written for. For 1.x code, try: import tensorflow.compat.v1 as tf",
         unless=("no_ibm_patch", "mesh_tf_import", "no_estimator"), overruled_by=("gpu_created", "progress")),
    Rule("binary_clash", "version_mismatch", "fatal", "A package was built against another version of its peer.",
         (Sign("undefined symbol: _ZN", r"k?(?:10tensorflow|4absl|3tsl)"),
          Sign("Descriptors cannot", "(?:not)?becreated"),
          Sign("compiled using NumPy 1.x cannot be run"), Sign("cannot import name 'runtime_version'"),
          Sign("Loaded runtime CuDNN library", r".{1,60}?butsourcewascompiledwith")),
         overruled_by=("gpu_created", "progress")),  # An optional plugin fails with the same words, as a warning.
    Rule("libraries_mixed", "version_mismatch", "fatal", "{} needs a library that is of another release.",
         (Sign("Could not load library",
               r"(libcu\w{1,30}\.so[.\d]{0,9}?)\.error:[^:]{1,300}:(?:undefinedsymbol|symbol_?\w|version)"),),
         "Keep one release of CUDA and cuDNN on the loader's path. To see them all: ldconfig -p | grep libcu; "
         "echo $LD_LIBRARY_PATH"),

    Rule("own_error", "{}", "fatal", "mtflms said why the run ended.",
         (Sign("mtflms: [", r"(?!error\])([a-z_]{1,40})\]"),
          Sign("mtflms: the run died.", r"rootcause\[([a-z_]{1,40})\]"),
          Sign("no usable GPU, because of", r"([a-z_]{1,40})\.")),
         "Follow the fix that is printed below that line."),
    *deaths.RULES,
    Rule("large_allocation", "large_host_allocation", "warning",
         "One tensor took over a tenth of the host's RAM. That matters only if the run is killed later.",
         (Sign("exceeds 10% of", "(?:free)?systemmemory"),)),

    _harmless("not_on_tpu", "'Running train on CPU' means 'not on a TPU'. It is printed on a GPU too.",
              Sign("Running train on CPU"), Sign("Running eval on CPU"), Sign("Running infer on CPU")),
    _harmless("allocator_retry", "The allocator refused an optional buffer, and the op went on without it.",
              Sign("The caller indicates that this is not a failure")),
    _harmless("factory_registered", "A library registered itself twice. The level is E, and nothing is wrong.",
              Sign("factory: Attempting to register factory"), Sign("Unable to register cuDNN factory"),
              Sign("computation placer already registered")),
    _harmless("numa", "The card's NUMA node is unknown, so TensorFlow assumes node 0.",
              Sign("NUMA node read from SysFS"), Sign("could not open file to read NUMA node"),
              Sign("Could not identify NUMA node"), Sign("does not support NUMA")),
    _harmless("tensorrt", "TensorRT is optional, and training does not use it.",
              Sign("Could not find TensorRT"), Sign("Cannot dlopen some TensorRT libraries"),
              Sign("Could not load dynamic library 'libnvinfer")),
    _harmless("profiler_library", "Only the profiler needs CUPTI.",
              Sign("Could not load dynamic library", "(?:lib)?cupti")),
    _harmless("cpu_instructions", "This is about the CPU's instruction sets, and says nothing of the GPU.",
              Sign("This TensorFlow binary is optimized"), Sign("TensorFlow binary was not compiled to use"),
              Sign("TensorFlow library wasn't compiled to use"), Sign("oneDNN custom operations are on")),
    _harmless("xla_host", "XLA starts a service for the host in every process, with a GPU or without.",
              Sign("initialized for platform Host"), Sign("executing computations on platform Host")),
    _harmless("card_found", "'Found device' proves nothing by itself: it is printed before failures too.",
              Sign("Found device", r"\d+withproperties")),
    _harmless("xla_gpu", "An XLA_GPU device is not a GPU: ordinary ops cannot run on it.", Sign("device:XLA_GPU:")),
)
# fmt: on
