"""Cuts the ops that write and read a large checkpoint into several, so that its tensors need not all exist at once.

The pieces of a save are written aside and then merged, as those of a sharded Saver are. So what comes of it is an
ordinary checkpoint with several data files, and its index is written last.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from mtflms.graph.nodes import SCOPE, Node, Nodes, behind, constant, port, producer, rewired
from mtflms.graph.step import Step
from mtflms.graph.variables import bytes_of, variable_of

_LEAST_PIECE_BYTES = 64 << 20
_MOST_PIECES = 32
_LARGE_BYTES = 1 << 20


class Restore(NamedTuple):
    """What one op reads: from the checkpoint that the node `prefix` names, tensors of these types, by their keys."""

    prefix: Node
    dtypes: dict[str, tf.DType]


def restores_of(step: Step) -> list[Restore]:
    """Those of a step that is large enough to have them cut."""
    found = []
    is_large = sum(map(bytes_of, step.variables.values())) > _LEAST_PIECE_BYTES
    for node in (own for own in step.nodes.values() if own.op == "RestoreV2" and is_large):
        prefix, keys = (step.nodes[producer(behind(step.nodes, own, "Identity"))] for own in node.inputs[:2])
        if keys.op == "Const" and len(dtypes := node.attrs["dtypes"].list.type) > 1:
            names = map(os.fsdecode, tf.make_ndarray(keys.attrs["value"].tensor))
            found.append(Restore(prefix, dict(zip(names, map(tf.as_dtype, dtypes), strict=True))))
    return found


def require_what_is_restored(restores: Iterable[Restore], fed: Mapping[str, np.ndarray]) -> None:
    """Stock's one op fails before any variable is assigned, and a program may catch that and train from scratch."""
    for prefix, dtypes in restores:
        given = np.ravel(fed[prefix.name]) if prefix.name in fed else prefix.attrs["value"].tensor.string_val
        if not (len(given) and tf.io.gfile.exists(f"{(path := os.fsdecode(given[0]))}.index")):
            continue
        saved = tf.train.NewCheckpointReader(path).get_variable_to_dtype_map()
        for key, dtype in dtypes.items():
            if key not in saved:
                raise tf.errors.NotFoundError(None, None, f"Key {key} not found in checkpoint")
            if saved[key] != dtype:
                message = f"tensor_name = {key}; expected dtype {dtype.name} does not equal original dtype"
                raise tf.errors.InvalidArgumentError(None, None, f"{message} {saved[key].name}")


def piece_bytes(all_bytes: int) -> int:
    """Of a save. A variable that is larger makes a piece by itself."""
    return max(_LEAST_PIECE_BYTES, all_bytes // _MOST_PIECES)


def in_pieces(step: Step) -> Step:
    nodes, instead = dict(step.nodes), dict[str, str]()
    for node in step.nodes.values():
        if node.op in ("SaveV2", "RestoreV2") and all(nodes[producer(own)].op == "Const" for own in node.inputs[1:3]):
            made = _saves(step.nodes, node) if node.op == "SaveV2" else _restores(step, node, instead)
            nodes |= {own.name: own for own in made}
    return step if len(nodes) == len(step.nodes) else step.with_nodes(rewired(nodes, instead))


def _part(nodes: Nodes, whole: Node, numbers: Sequence[int], prefix: str) -> list[Node]:
    """The op for some of its tensors comes last, after its constants."""
    name = f"{SCOPE}/piece/{whole.name}/{numbers[0]}"
    lists = (tf.make_ndarray(nodes[producer(own)].attrs["value"].tensor)[numbers] for own in whole.inputs[1:3])
    given = [
        constant(f"{name}/{at}", own, tf.string, whole.device).waiting_for(producer(prefix))
        for at, own in enumerate(lists)
    ]
    types = tf.AttrValue.ListValue(type=[whole.attrs["dtypes"].list.type[number] for number in numbers])
    tensors = [whole.inputs[3 + number] for number in numbers if whole.op == "SaveV2"]
    part = whole._replace(name=name, inputs=(prefix, *(own.output() for own in given), *tensors))
    return [*given, part.with_attrs(dtypes=tf.AttrValue(list=types), _output_shapes=None)]


def _saves(nodes: Nodes, save: Node) -> Iterator[Node]:
    variables = (variable_of(nodes, behind(nodes, own, "Identity", "ReadVariableOp")) for own in save.inputs[3:])
    sizes = [bytes_of(variable) if variable else 0 for variable in variables]
    pieces: list[list[int]] = [[]]
    taken, most = 0, piece_bytes(sum(sizes))
    for number, size in enumerate(sizes):
        if taken and taken + size > most:
            taken, pieces = 0, [*pieces, []]
        pieces[-1].append(number)
        taken += size
    if len(pieces) == 1:
        return

    def new(op_type: str, name: str, *inputs: str) -> Node:
        return Node(f"{SCOPE}/piece/{save.name}/{name}", op_type, inputs, (), save.device)

    prefixes, parts = [], []
    for numbers in pieces:
        suffix = constant(new("Const", f"suffix_{numbers[0]}").name, f"_temp_{numbers[0]}", tf.string, save.device)
        suffix = suffix.waiting_for(producer(save.inputs[0]))
        prefix = new("StringJoin", f"prefix_{numbers[0]}", save.inputs[0], suffix.output()).with_attrs(
            N=2, separator=""
        )
        *given, part = _part(nodes, save, numbers, prefix.output())
        yield from (suffix, prefix, *given, part)
        prefixes.append(prefix.output())
        parts.append(part.name)
    listed = new("Pack", "prefixes", *prefixes).with_attrs(N=len(prefixes), T=tf.string, axis=0)
    merge = Node(save.name, "MergeV2Checkpoints", (listed.output(), save.inputs[0]), tuple(parts), save.device)
    yield from (listed, merge.with_attrs(delete_old_dirs=True))


def _restores(step: Step, restore: Node, instead: dict[str, str]) -> Iterator[Node]:
    """Each large tensor gets an op of its own. `instead` gains the tensors that take the place of the old op's."""
    nodes, sizes = step.nodes, [0] * len(restore.attrs["dtypes"].list.type)
    if restore.name in step.fetched or any(restore.name in node.after for node in nodes.values() if len(sizes) > 1):
        return
    for assign in (node for node in nodes.values() if node.op in ("Assign", "AssignVariableOp") and len(sizes) > 1):
        value, variable = behind(nodes, assign.inputs[1], "Identity"), variable_of(nodes, assign.inputs[0])
        if variable and producer(value) == restore.name:
            sizes[port(value)] = bytes_of(variable)
    if sum(sizes) > _LEAST_PIECE_BYTES:
        small = [number for number, size in enumerate(sizes) if size < _LARGE_BYTES]
        for numbers in filter(None, [small, *([number] for number, size in enumerate(sizes) if size >= _LARGE_BYTES)]):
            *given, part = _part(nodes, restore, numbers, restore.inputs[0])
            yield from (*given, part)
            instead |= {restore.output(number): part.output(at) for at, number in enumerate(numbers)}
