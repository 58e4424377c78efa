"""Makes on the host those variables of Keras and of other eager code for which their card has no room.

Note [Variables in their card's place]: such a variable is an ordinary one on the CPU, so checkpoints and SavedModels
are stock's. Its handle remembers the card that it was meant for. While a function is traced, that is its device, so the
graph is stock's too, and the plan streams it like an Estimator's.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from mtflms import patches
from mtflms.devices import cards
from mtflms.devices.cards import Card
from mtflms.frontends import eager_updates
from mtflms.graph.capture.function import MEANT_FOR
from mtflms.graph.ibm_options import Limits
from mtflms.graph.placer import card_named, host_of
from mtflms.patches import Stock
from mtflms.planner.program import HOST
from mtflms.planner.state import LEAST_BYTES
from mtflms.runtime.early_places import EarlyPlaces, budget_of
from mtflms.runtime.job import Job, Settings
from mtflms.runtime.process import PROCESS

_COPIES, _NEARLY_EMPTY = 3, 0.25  # An initializer makes three, as in `random * scale + mean`.
# Its `card` is that of a variable on the host, while code is colocated with it. `making` is the device scope of an
# initializer that runs on the host, unless it `has_left` that for a draw.
_scope = threading.local()


def install() -> None:
    for patch in patches.VARIABLE_INITS:
        patch.add(_init)
    patches.RANDOM_SEED.add(_get_seed)
    for patch in patches.RANDOM_DRAWS:
        patch.add(_draw)
    patches.VARIABLE_HANDLE.add(_handle)
    patches.VARIABLE_DEVICE.add(_device)
    patches.COLOCATE_WITH.add(_colocate_with)
    for patch in patches.VARIABLE_ACCESSES:
        patch.add(_on_its_own_device)


class _Places(EarlyPlaces):
    def __init__(self) -> None:
        super().__init__()
        self.cards = cards.open_cards("", context.context().config)
        self._is_tidy = False
        for variable in (own for own in gc.get_objects() if type(own) is ResourceVariable):  # Those made before.
            if "_handle" in vars(variable) and not variable._in_graph_mode and (card := self.card_for(variable.device)):
                self.add(card, variable.handle, _bytes(variable.shape, variable.dtype))

    def card_for(self, device: str) -> Card | None:
        number = card_named(device, tuple(card.name for card in self.cards))
        number = 0 if cards.imagined() else number  # With no real card, all that is colocated asks for the CPU.
        return self.cards[number or 0] if self.cards and number != HOST else None

    def has_room(self, card: Card, size_bytes: int, settings: Settings) -> bool:
        if not (self._is_tidy or super().has_room(card, size_bytes, settings)):
            gc.collect()  # A Keras model that nothing uses any more still holds its variables.
            self._is_tidy = True
        return super().has_room(card, size_bytes, settings)

    def add(self, card: Card, handle: tf.Tensor, size_bytes: int) -> None:
        if size_bytes >= LEAST_BYTES:
            self.taken[card.name], self._is_tidy = self.taken[card.name] + size_bytes, False
            weakref.finalize(handle, self.taken.subtract, {card.name: size_bytes})


_places = functools.cache(_Places)


def _settings() -> Settings:
    """Eager gradients have no plan, and so nothing that would stream a variable."""
    limits = None if PROCESS.trains_eagerly else PROCESS.functions
    settings = Job(bool(limits), limits=limits or Limits()).settings
    return settings._replace(swaps=settings.swaps and not PROCESS.trains_eagerly)


def _bytes(shape: object, dtype: tf.DType | None) -> int:
    return (tf.TensorShape(shape).num_elements() or 0) * tf.as_dtype(dtype or tf.float32).size


def _card(size_bytes: int) -> Card | None:
    """The card on which a variable of this size would be made just now, if it is worth a thought."""
    if size_bytes < LEAST_BYTES or not (tf.executing_eagerly() and _settings().swaps):
        return None
    return _places().card_for(getattr(_scope, "card", "") or context.context().device_name)


def _init(stock: Stock, variable: ResourceVariable, *args: Any, **kwargs: Any) -> None:
    """A first value is made where stock makes it while the card is nearly empty, since the host may round otherwise.

    Later, its temporaries would not fit, or would scatter the variables over the card's memory.
    """
    value, shape = kwargs.get("initial_value"), kwargs.get("shape")
    size_bytes = value.nbytes if isinstance(value, np.ndarray) else _bytes(shape, kwargs.get("dtype"))
    is_still_to_make = callable(value) or isinstance(value, np.ndarray)
    card = _card(LEAST_BYTES if callable(value) and shape is None else size_bytes) if is_still_to_make else None
    budget_bytes = card and budget_of(card, _settings())
    if card and budget_bytes and _places().taken[card.name] + _COPIES * size_bytes > _NEARLY_EMPTY * budget_bytes:

        def made_on_host() -> object:
            with contextlib.ExitStack() as whole, contextlib.ExitStack() as scope:
                scope.enter_context(tf.device(host_of(card.name)))
                _scope.making, _scope.has_left = (scope, context.context().device_name), False
                whole.callback(vars(_scope).pop, "making", None)
                return value() if callable(value) else tf.convert_to_tensor(value, kwargs.get("dtype"))

        kwargs["initial_value"] = made_on_host
    stock(variable, *args, **kwargs)


def _get_seed(stock: Stock, op_seed: object) -> object:
    """Eager draws with one seed share a sequence on each device, so these stay where stock has them."""
    scope, host = getattr(_scope, "making", (None, ""))
    if scope and op_seed is not None and context.context().device_name == host:
        scope.close()
        _scope.has_left = True
    return stock(op_seed)


def _draw(stock: Stock, *args: Any, **kwargs: Any) -> tf.Tensor:
    """What an initializer does with such a draw is for the host again."""
    drawn = stock(*args, **kwargs)
    if vars(_scope).pop("has_left", False) and hasattr(_scope, "making"):
        scope, host = _scope.making
        scope.enter_context(tf.device(host))
    return drawn


def _handle(stock: Stock, shape: object, dtype: tf.DType, *args: Any, **kwargs: Any) -> tf.Tensor:
    size_bytes = _bytes(shape, dtype)
    card, beside = _card(size_bytes), getattr(_scope, "card", "")
    if card and not _places().has_room(card, size_bytes, _settings()):
        with tf.device(host_of(card.name)):
            handle = stock(shape, dtype, *args, **kwargs)
        setattr(handle, MEANT_FOR, card.name)
        eager_updates.install()
        return handle
    with tf.device(beside) if beside else contextlib.nullcontext():
        handle = stock(shape, dtype, *args, **kwargs)
    if card:
        _places().add(card, handle, size_bytes)
    return handle


def _meant_for(variable: object) -> str:
    return getattr(getattr(variable, "_handle", variable), MEANT_FOR, "")


def _device(stock: Callable[[ResourceVariable], str], variable: ResourceVariable) -> str:
    """A strategy tells its replicas apart by their variables' devices."""
    card = _meant_for(variable)
    return card if card and (variable._distribute_strategy or not tf.executing_eagerly()) else stock(variable)


def _colocate_with(stock: Stock, op: object, *args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[object]:
    """What is made beside such a variable, as its optimizer's slots are, is meant for the same card."""

    @contextlib.contextmanager
    def beside(card: str) -> Iterator[None]:
        before, _scope.card = getattr(_scope, "card", ""), card
        try:
            with tf.device(host_of(card)):
                yield
        finally:
            _scope.card = before

    card = _meant_for(op)
    return beside(card) if card and tf.executing_eagerly() else stock(op, *args, **kwargs)


def _on_its_own_device(stock: Stock, variable: ResourceVariable, *args: Any, **kwargs: Any) -> object:
    """Stock would take the value through the card, which may be too small for it."""
    card = _meant_for(variable)
    with tf.device(host_of(card)) if card and tf.executing_eagerly() else contextlib.nullcontext():
        return stock(variable, *args, **kwargs)
