"""Words the refusal of a step that cannot fit: the smallest budget, what sets it, and how to need less."""

from __future__ import annotations

from mtflms.config import SwapConfig
from mtflms.devices.cards import Card
from mtflms.errors import DoesNotFitError
from mtflms.findings import gin_flag
from mtflms.graph.ibm_options import Limits
from mtflms.pipeline.model_facts import ModelFacts
from mtflms.planner.planner import NoRoomError
from mtflms.units import MIB, format_size, size_to_paste


def refusal(
    error: NoRoomError,
    card: Card,
    budget_bytes: int,
    swap: SwapConfig,
    model: ModelFacts,
    limits: Limits,
    variables_exist: bool,
) -> DoesNotFitError:
    by_state = error.resident_bytes > error.op_bytes
    state, op = format_size(error.resident_bytes), f"{error.op} needs {format_size(error.op_bytes)} at once"
    cause = f"The variables take {state}, and {op}" if by_state else f"{op}, beside {state} of variables"
    smallest = gin_flag("SwapConfig.budget", size_to_paste(error.needed_bytes))
    if error.needed_bytes > card.limit_bytes - card.taken_bytes:
        taken = f", and other parts of the program hold {format_size(card.taken_bytes)}" * (card.taken_bytes >= MIB)
        smallest += f" (on a larger card: TensorFlow can use {format_size(card.limit_bytes)} of this one{taken})"
    way = _way_to_need_less(by_state, swap, model, variables_exist)
    if limits.restricting_arguments:
        way = f"let everything move: take {' and '.join(limits.restricting_arguments)} out of the script."
    if limits.most_bytes(card.limit_bytes) < min(error.needed_bytes, card.limit_bytes):
        smallest += " (and raise autotune_gpu_mem or TF_LMS_SIMULATOR_MEM_RATIO, which hold the budget down)"
    return DoesNotFitError(
        f"The step cannot fit in {format_size(budget_bytes)} on {card.label}. {cause}.",
        f"The smallest budget that works: {smallest}\nTo need less, though perhaps not yet little enough, {way}",
    )


def _way_to_need_less(by_state: bool, swap: SwapConfig, model: ModelFacts, variables_exist: bool) -> str:
    if swap.exclude:
        return "let everything move: " + gin_flag("SwapConfig.exclude", [])
    if by_state and variables_exist:
        return "use an optimizer with less state. Variables can wait on the host only under an Estimator or `rewrite`."
    if by_state and not swap.offload_state:
        return "let variables wait on the host: " + gin_flag("SwapConfig.offload_state", True)
    if not model.is_mesh:
        return "use a smaller batch or shorter inputs, or split the largest layer."
    if model.mode != "train":
        return "take one sequence at a time: " + gin_flag("utils.run.batch_size", ("sequences_per_replica", 1))
    if model.sequences_at_once != 1:
        binding = "utils.serialize_num_microbatches.tokens_per_microbatch_per_replica"
        return "take one sequence at a time, with the same global batch: " + gin_flag(binding, 1)
    if len(model.lengths) and not by_state:
        halves = {name: max(1, length // 2) for name, length in model.lengths.items()}
        return "shorten the sequences: " + gin_flag("utils.run.sequence_length", halves)
    return "halve the weights and their gradients: " + " ".join(
        gin_flag(f"utils.get_variable_dtype.{name}_dtype", "bfloat16") for name in ("slice", "activation")
    )
