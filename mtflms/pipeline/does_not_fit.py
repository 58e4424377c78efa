"""Words the refusal of a step that cannot fit: the smallest budget, what makes it up, and what would fit instead."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from mtflms.config import SwapConfig
from mtflms.errors import DoesNotFitError
from mtflms.findings import gin_flag
from mtflms.graph.ibm_options import Limits
from mtflms.pipeline import planning
from mtflms.pipeline.model_facts import ModelFacts
from mtflms.pipeline.planning import Hardware
from mtflms.planner import fit, smaller
from mtflms.planner.planner import NoRoomError
from mtflms.planner.program import Program
from mtflms.planner.smaller import Sizes
from mtflms.units import MIB, format_size, size_to_paste

_SHOWN_OPERANDS = 4


@dataclasses.dataclass(frozen=True)
class Refused:
    """A Program for which `planning.decide` has raised `error`, with what it was asked."""

    error: NoRoomError
    program: Program
    hardware: Hardware
    swap: SwapConfig
    on_host: Collection[str] | None

    @property
    def cause(self) -> str:
        error = self.error
        shapes = [
            f"{own.dtype}{list(own.shape)}".replace("resource", "variable") for own in error.operands[:_SHOWN_OPERANDS]
        ]
        shapes += [f"and {len(error.operands) - _SHOWN_OPERANDS} more"] * (len(error.operands) > _SHOWN_OPERANDS)
        op = f"{error.op} ({error.op_type} of {', '.join(shapes)})" if shapes else error.op
        parts = {
            "of variables and constants that stay on the card": error.resident_bytes,
            "of other tensors that cannot leave it just then": error.held_bytes,
            "that are free, but in pieces": error.scattered_bytes,
            "of margin": error.margin_bytes,
        }
        beside = ", ".join(
            f"{format_size(size)} {what}" for what, size in parts.items() if size > sum(parts.values()) // 100
        )
        return f"{op} needs {format_size(error.op_bytes)} at once. Beside it are {beside}."

    def sizes_that_fit(self, now: Sizes) -> Sizes | None:
        hardware, swap, rooms = self.hardware, self.swap, self.hardware.rooms(self.swap)

        def fits(program: Program) -> bool:
            return not fit.shortfall(program, rooms, swap.offload_state, self.on_host, hardware.margin_share)

        return smaller.that_fits(self.program, now, max(hardware.budgets(swap).values()), fits)

    def error_for_a_run(self, model: ModelFacts, limits: Limits) -> DoesNotFitError:
        error, card = self.error, self.hardware.cards[self.error.card]
        smallest = gin_flag("SwapConfig.budget", size_to_paste(error.needed_bytes))
        if error.needed_bytes > card.limit_bytes - card.taken_bytes:
            held_bytes = card.taken_bytes - card.unreachable_bytes
            taken = f", and other parts of the program hold {format_size(held_bytes)}" * (held_bytes >= MIB)
            smallest += f" (on a larger card: TensorFlow can use {format_size(card.limit_bytes)} of this one{taken})"
        if card.unreachable_bytes:
            smallest += (
                f"\nMemory growth has cut {format_size(card.unreachable_bytes)} off the card. "
                "To get it back: export TF_FORCE_GPU_ALLOW_GROWTH=false"
            )
        if limits.most_bytes(card.limit_bytes) < min(error.needed_bytes, card.limit_bytes):
            smallest += " (and raise autotune_gpu_mem or TF_LMS_SIMULATOR_MEM_RATIO, which hold the budget down)"
        budget_bytes = planning.budget_bytes(card, self.swap)
        if self.on_host and self.swap.offload_state:
            less = planning.smallest_budget(self.program, self.hardware, self.swap, self.on_host)
            if less < budget_bytes:
                flag = gin_flag("SwapConfig.budget", size_to_paste(less))
                smallest += f"\nA lower one works too, since more variables then start on the host: {flag}"
        budget = format_size(budget_bytes)
        return DoesNotFitError(
            f"The step cannot fit in {budget} on {card.label}. {self.cause}",
            f"The smallest budget that works: {smallest}\n{self._way_to_need_less(model, limits)}",
        )

    def _way_to_need_less(self, model: ModelFacts, limits: Limits) -> str:
        swap, lead = self.swap, "To need less, though perhaps not yet little enough,"
        if limits.restricting_arguments:
            return f"{lead} let everything move: take {' and '.join(limits.restricting_arguments)} out of the script."
        if swap.exclude:
            return f"{lead} let everything move: {gin_flag('SwapConfig.exclude', [])}"
        if self.error.resident_bytes > self.error.op_bytes and not swap.offload_state:
            return f"{lead} let variables wait on the host: {gin_flag('SwapConfig.offload_state', True)}"
        now = smaller.sizes_of(self.program)
        if model.is_mesh:
            now = Sizes(model.sequences_at_once or 1, tuple(model.lengths.values()))
        if (then := self.sizes_that_fit(now)) is None:
            return self.nothing_fits
        budget = format_size(self.hardware.budgets(swap)[self.error.card])
        return f"Or stay in {budget}, where the planner fits {changes(now, then, len(self.hardware.cards))}" + (
            f": {_mesh_flags(model, now, then)}" if model.is_mesh else "."
        )

    @property
    def nothing_fits(self) -> str:
        if self.on_host is not None and self.error.resident_bytes > self.error.op_bytes and not self.on_host:
            return "Its variables were made before mtflms was on. Switch it on first, and they can wait on the host."
        return "No smaller batch, length or number format fits the present budget: the layer itself has to be smaller."


def changes(now: Sizes, then: Sizes, cards: int) -> str:
    each = " on each card" * (cards > 1)
    parts = [f"{then.batch} example{'s' * (then.batch > 1)} at a time{each} (now {now.batch})"] * (
        then.batch != now.batch
    )
    if then.lengths != now.lengths:
        lengths = [" + ".join(map(str, own.lengths)) for own in (then, now)]
        parts.append("a length of {} (now {})".format(*lengths))
    return ", with ".join(parts + ["weights and activations of 16 bits"] * then.is_narrow)


def _mesh_flags(model: ModelFacts, now: Sizes, then: Sizes) -> str:
    flags = []
    if then.batch != now.batch and model.mode != "train":
        flags.append(gin_flag("utils.run.batch_size", ("sequences_per_replica", then.batch)))
    elif then.batch != now.batch:  # The global batch stays as it is.
        tokens = then.batch * max(then.lengths, default=1)
        flags.append(gin_flag("utils.serialize_num_microbatches.tokens_per_microbatch_per_replica", tokens))
    if then.lengths != now.lengths:
        flags.append(gin_flag("utils.run.sequence_length", dict(zip(model.lengths, then.lengths, strict=True))))
    for name in ("slice", "activation") if then.is_narrow else ():
        flags.append(gin_flag(f"utils.get_variable_dtype.{name}_dtype", "bfloat16"))
    return " ".join(flags)
