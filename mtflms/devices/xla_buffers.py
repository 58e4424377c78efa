"""Asks XLA what buffers it assigns to a function on a card."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import tensorflow.compat.v1 as tf
from tensorflow.compiler.xla.service.hlo_pb2 import HloProto
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager.context import Context

from mtflms.devices.cards import Card, Session
from mtflms.graph.passes.fusions import Scratch
from mtflms.graph.placer import card_named, host_of

_STAGE = "optimized_hlo_proto_serialized"
_NO_PLATFORM = [None] * ("platform_name" in inspect.signature(Context.get_compiler_ir).parameters)

_known: dict[tuple[str, str], int | None] = {}


def scratch_sizes(cards: Sequence[Card], session: Session) -> Scratch:
    """It has an eager context of its own, since the program's would open the cards with other options."""
    options = pywrap_tfe.TFE_NewContextOptions()
    pywrap_tfe.TFE_ContextOptionsSetConfig(options, session.config.SerializeToString())
    context = pywrap_tfe.TFE_NewContext(options)
    pywrap_tfe.TFE_DeleteContextOptions(options)

    def scratch_of(
        function: FunctionDef, taken: Sequence[tf.TensorSpec], made: Sequence[tf.TensorSpec], device: str
    ) -> int | None:
        card = cards[card_named(device, tuple(own.name for own in cards)) or 0]
        if (key := (card.model, function.signature.name)) not in _known:
            assigned = _assigned_bytes(context, function, taken, host_of(card.name) if card.is_emulated else card.name)
            results = sum(own.shape.num_elements() * own.dtype.size for own in made)
            _known[key] = assigned and max(0, assigned - results)
        return _known[key]

    return scratch_of


def _assigned_bytes(context: object, function: FunctionDef, taken: Sequence[tf.TensorSpec], device: str) -> int | None:
    """All that XLA asks of the allocator."""
    serialized = function.SerializeToString()
    pywrap_tfe.TFE_ContextAddFunctionDef(context, serialized, len(serialized))
    try:
        found = pywrap_tfe.TF_GetCompilerIr(context, function.signature.name, _STAGE, device, taken, [], *_NO_PLATFORM)
    except ValueError:
        return None
    buffers = HloProto.FromString(found).buffer_assignment.buffer_allocations
    asked = (
        own for own in buffers if not (own.is_entry_computation_parameter or own.is_constant or own.is_thread_local)
    )
    return sum(own.size for own in asked) or None
