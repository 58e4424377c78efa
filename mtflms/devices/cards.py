"""Opens the cards, only ever with the options of the session that will use them, and reads their allocators."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import device_lib

from mtflms.devices import tasks
from mtflms.devices.options import OwnGraph

_LOCAL = "/job:localhost/replica:0/task:0"
_EMULATED = "softgpu"


class Card(NamedTuple):
    """`taken_bytes` is what other sessions of this process hold, such as the training during an evaluation.

    Of those, `unreachable_bytes` are free, but not in the one piece that a plan needs.
    """

    name: str
    limit_bytes: int
    description: str = ""
    taken_bytes: int = 0
    unreachable_bytes: int = 0

    @property
    def label(self) -> str:
        """The name as people write it, such as 'GPU:0'."""
        return self.name.removeprefix(_LOCAL).removeprefix("/device:")

    @property
    def model(self) -> str:
        return re.sub(r"(device|pci bus id): [^,]*(, )?", "", self.description) or self.name

    @property
    def is_emulated(self) -> bool:
        return _EMULATED in self.description

    @property
    def capability(self) -> str:
        """A software card, and one that has not been opened, counts as a V100."""
        found = re.search(r"compute capability: ([\d.]+)", self.description)
        return found[1] if found else "7.0"


class Session(NamedTuple):
    """What a session is made with, and so what the cards are opened with."""

    target: str
    config: tf.ConfigProto


_imagined: list[Card] = []  # In a process that only builds a graph for `plan` or `tune`, the cards that it is told of.


def imagine(count: int, limit_bytes: int, is_emulated: bool = False) -> None:
    _imagined[:] = [
        Card(f"{_LOCAL}/device:GPU:{number}", limit_bytes, _EMULATED * is_emulated) for number in range(count)
    ]


def imagined() -> list[Card]:
    return list(_imagined)


def visible_count(config: tf.ConfigProto | None = None) -> int:
    """How many local cards a session with `config` would get. It opens none of them."""
    count = len(_imagined or tf.config.list_physical_devices("GPU"))
    if config is None or _imagined:
        return count
    if listed := config.gpu_options.visible_device_list:
        count = min(count, len(listed.split(",")))
    return min(count, config.device_count.get("GPU", count))


def unopened_cards(limit_bytes: int) -> list[Card]:
    """The local cards, for when the session's options are not known. Their size is taken on trust."""
    return [Card(f"{_LOCAL}/device:GPU:{n}", limit_bytes) for n in range(visible_count())]


def open_cards(target: str, config: tf.ConfigProto) -> list[Card]:
    if _imagined:
        return imagined()
    if target:
        return _cards_of_cluster(target, config)
    return [
        Card(
            _LOCAL + device.name,
            device.memory_limit,
            device.physical_device_desc.removeprefix("name: "),
        )
        for device in device_lib.list_local_devices(config)
        if device.device_type == "GPU"
    ]


def taken_bytes(card: Card, session: Session) -> int:
    """What this process holds of the card just now. Of another process's card nothing is known."""
    return 0 if session.target or _imagined else PeakMeter(session.config).in_use_bytes(card)


def _cards_of_cluster(target: str, config: tf.ConfigProto) -> list[Card]:
    """The first is the card that gets an op with no device: one of the target's own task, if that has any."""
    with tf.Session(target, OwnGraph(), config) as session:
        devices = session.list_devices()
    own_task = tasks.task_of(devices[0].name)
    described = tasks.descriptions(target, frozenset(device.incarnation for device in devices))
    cards = [
        Card(device.name, device.memory_limit_bytes, described.get(device.name, "").removeprefix("name: "))
        for device in devices
        if device.device_type == "GPU"
    ]
    return sorted(cards, key=lambda card: (tasks.task_of(card.name) != own_task, card.name))


@functools.cache
def _eager_context(config: bytes) -> object:
    """Kept for the life of the process, like the allocators: deleting one while a session runs can crash."""
    options = pywrap_tfe.TFE_NewContextOptions()
    try:
        pywrap_tfe.TFE_ContextOptionsSetConfig(options, config)
        return pywrap_tfe.TFE_NewContext(options)
    finally:
        pywrap_tfe.TFE_DeleteContextOptions(options)


class PeakMeter:
    """Reads the local allocators' peaks.

    Only an eager context can. The global one would open every card with its own options, so this uses a private one.
    """

    def __init__(self, config: tf.ConfigProto) -> None:
        self._context = _eager_context(config.SerializeToString(deterministic=True))

    def reset(self, card: Card) -> None:
        pywrap_tfe.TFE_ResetMemoryStats(self._context, card.label)

    def in_use_bytes(self, card: Card) -> int:
        return pywrap_tfe.TFE_GetMemoryInfo(self._context, card.label)["current"]

    def peak_bytes(self, card: Card) -> int:
        return pywrap_tfe.TFE_GetMemoryInfo(self._context, card.label)["peak"]
