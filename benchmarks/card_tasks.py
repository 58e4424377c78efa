"""What one process of `make bench-card` can be asked to do. Arguments and results are plain data."""

from __future__ import annotations

import collections
import dataclasses
import platform
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

import mtflms
from benchmarks import card_steps
from mtflms.devices import ranks, step_costs
from mtflms.devices.cards import PeakMeter, Session, open_cards
from mtflms.devices.options import with_exact_chunks
from mtflms.units import MIB


class Tasks:
    """A training run is asked to `build`, `open`, maybe `plan`, `initialize`, and `step` many times."""

    def __init__(self, is_emulated: bool) -> None:
        tf.disable_eager_execution()
        tf.config.set_visible_devices([], "GPU")  # A session opens the card, at the size that it is to have.
        self._is_emulated = is_emulated

    def check(self) -> dict[str, Any]:
        """Describes the first card, once it has run a kernel from each source: cuBLAS, the wheel, and ptxas."""
        config = tf.ConfigProto()
        config.gpu_options.allow_growth = True
        if not tf.config.list_physical_devices("GPU"):
            raise mtflms.ConfigError(
                "TensorFlow sees no GPU.", "Run `mtflms doctor` for the cause, or rehearse with --softgpu 4GiB."
            )
        config.gpu_options.visible_device_list = "0"
        card = open_cards("", config)[0]
        numbers = np.random.default_rng(0).uniform(0.25, 0.75, (64, 64)).astype(np.float32)
        with tf.Graph().as_default() as graph:
            given, results = tf.placeholder(tf.float32, numbers.shape), []
            for device in (card.name, "/cpu:0"):
                with tf.device(device):
                    results.append(tf.reduce_sum(tf.rsqrt(tf.pow(given @ given, given)) * tf.nn.softmax(given), 0))
        with tf.Session(graph=graph, config=config) as session:
            if not np.allclose(*session.run(results, {given: numbers}), rtol=1e-2):
                raise mtflms.ConfigError("The card and the CPU give other results.", "Check its CUDA libraries.")
        versions = {"mtflms": mtflms.__version__, "tensorflow": tf.__version__, "python": platform.python_version()}
        return {
            "description": card.description,
            "emulated": card.is_emulated,
            "mib": card.limit_bytes // MIB,
            "tf32": tf.config.experimental.tensor_float_32_execution_enabled(),
            "versions": versions,
            "libraries": _cuda_libraries(),
        }

    def build(self, workload: str, how: str) -> None:
        self._training = card_steps.build(workload, how)

    def open(self, mib: int) -> None:
        """Several cards are parts of one GPU. A software card cannot be split, so there they are several."""
        config, count = tf.ConfigProto(allow_soft_placement=True), self._training.cards
        parts = [[mib]] * count if self._is_emulated else [[mib] * count]
        config.gpu_options.visible_device_list = ",".join(map(str, range(len(parts))))
        for sizes in parts:
            config.gpu_options.experimental.virtual_devices.add().memory_limit_mb.extend(sizes)
        config.gpu_options.experimental.disallow_retry_on_allocation_failure = True  # Any wait for memory is a failure.
        config.graph_options.rewrite_options.memory_optimization = RewriterConfig.MANUAL
        self._config = with_exact_chunks(config)
        self._cards, self._meter = open_cards("", self._config), PeakMeter(self._config)

    def plan(self, recompute: bool) -> dict[str, Any]:
        swap = mtflms.SwapConfig(recompute=recompute)
        device = mtflms.rewrite(self._training.fetches, swap, session_config=self._config).devices[0]
        plan = {name: getattr(device, name) for name in ("predicted_peak_bytes", "to_host_bytes", "recomputed_bytes")}
        times = ("predicted_seconds", "stock_seconds", "to_host_bytes_per_second", "to_device_bytes_per_second")
        return plan | {name: getattr(device.timing, name) for name in times if device.timing}

    def initialize(self) -> None:
        self._session = tf.Session(graph=self._training.fetches[0].graph, config=self._config)
        for op in self._training.setup:
            self._session.run(op)

    def step(self) -> dict[str, Any]:
        for card in self._cards:
            self._meter.reset(card)
        start = time.perf_counter()
        loss = float(self._session.run(self._training.fetches)[1])
        seconds = time.perf_counter() - start
        return {"loss": loss, "seconds": seconds, "peak_bytes": max(map(self._meter.peak_bytes, self._cards))}

    def read(self) -> None:
        self._read = card_steps.read(self._training, self._cards[0].description)

    def time_costs(self) -> dict[str, Any]:
        """As a run does before it plans: the card's own, and those of the step's ops."""
        session, room_bytes, program = Session("", self._config), self._cards[0].limit_bytes, self._read.reading.program
        (own,) = ranks.costs_of(self._cards[:1], None, session, room_bytes)
        calls, plain = self._read.context.calls, own.roofline
        (roofline,) = step_costs.rooflines(program, calls, self._cards[:1], [plain], session, room_bytes, afresh=True)
        counts = collections.Counter(op.work.call for _, op, _ in program.all_ops() if op.work.call)
        return {
            "card": {
                "roofline": {name: getattr(plain, name) for name in ("launch_seconds", "unit_seconds", "overlaps")},
                "link": dataclasses.asdict(own.link),
            },
            "step": {
                "kernels": counts.total(),
                "ops": {name: {"count": counts[name], **cost._asdict()} for name, cost in roofline.timed.items()},
            },
        }


def _cuda_libraries() -> list[str]:
    """The files that are loaded, whose names hold their versions, the driver's too."""
    names = (line.rpartition("/")[2] for line in Path("/proc/self/maps").read_text().splitlines())
    return sorted({name for name in names if name.startswith("libcu") and not name.startswith("libcurl")})
