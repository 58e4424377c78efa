"""Opens the cards, only ever with the options of the session that will use them, and reads their allocators."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import device_lib

from mtflms.devices import tasks


class Card(NamedTuple):
    """`taken_bytes` is what other sessions of this process hold, such as the training during an evaluation."""

    name: str
    limit_bytes: int
    description: str = ""
    taken_bytes: int = 0

    @property
    def label(self) -> str:
        """The name as people write it, such as 'GPU:0'."""
        return self.name.removeprefix("/job:localhost/replica:0/task:0").removeprefix("/device:")

    @property
    def is_emulated(self) -> bool:
        return "softgpu" in self.description


def visible_count(config: Any = None) -> int:
    """How many local cards a session with `config` would get. It opens none of them."""
    count = len(tf.config.list_physical_devices("GPU"))
    if config is None:
        return count
    if listed := config.gpu_options.visible_device_list:
        count = min(count, len(listed.split(",")))
    return min(count, config.device_count.get("GPU", count))


def unopened_cards(limit_bytes: int) -> list[Card]:
    """The local cards, for when the session's options are not known. Their size is taken on trust."""
    return [Card(f"/job:localhost/replica:0/task:0/device:GPU:{n}", limit_bytes) for n in range(visible_count())]


def open_cards(target: str, config: Any) -> list[Card]:
    if target:
        return _cards_of_cluster(target, config)
    cards = [
        Card(
            f"/job:localhost/replica:0/task:0{device.name}",
            device.memory_limit,
            device.physical_device_desc.removeprefix("name: "),
        )
        for device in device_lib.list_local_devices(config)
        if device.device_type == "GPU"
    ]
    return [card._replace(taken_bytes=PeakMeter(config).in_use_bytes(card)) for card in cards]


def _cards_of_cluster(target: str, config: Any) -> list[Card]:
    """The first is the card that gets an op with no device: one of the target's own task, if that has any."""
    with tf.Session(target, tf.Graph(), config) as session:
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
def _eager_context(config: bytes) -> Any:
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

    def __init__(self, config: Any) -> None:
        self._context = _eager_context(config.SerializeToString(deterministic=True))

    def reset(self, card: Card) -> None:
        pywrap_tfe.TFE_ResetMemoryStats(self._context, card.label)

    def in_use_bytes(self, card: Card) -> int:
        return pywrap_tfe.TFE_GetMemoryInfo(self._context, card.label)["current"]

    def peak_bytes(self, card: Card) -> int:
        return pywrap_tfe.TFE_GetMemoryInfo(self._context, card.label)["peak"]
