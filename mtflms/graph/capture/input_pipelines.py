"""Works out the largest batches that a `tf.data` pipeline or a queue can give, from its ops alone."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.ops.control_flow_util_v2 import get_func_graph

from mtflms.graph import optimize
from mtflms.graph.nodes import SCOPE, Node
from mtflms.graph.read import shapes
from mtflms.graph.step import Library, Step, library_of

# For each component of an element, its largest size in each dimension. None is a size that the ops do not show.
Bounds = list[tf.TensorShape]

_BATCHERS = ("BatchDataset", "PaddedBatchDataset", "ParallelBatchDataset")
_MAPPERS = ("MapDataset", "ParallelMapDataset")
_SAME_ELEMENTS = (
    *("Prefetch", "Repeat", "Shuffle", "Take", "Skip", "Cache", "Filter", "Shard", "AutoShard", "IgnoreErrors"),
    *("Options", "Finalize", "Optimize", "Model", "MaxIntraOp", "PrivateThreadPool", "Assert", "RebatchDataset"),
)


def largest_batch(source: tf.Operation) -> Bounds:
    """For each tensor of the batch that an op takes, as its outputs or inside an optional."""
    declared = declared_batch(source)
    if source.type.startswith(("QueueDequeueUpTo", "QueueDequeueMany")):
        return _filled(declared, _stacked(source.inputs[1], [shape[1:] for shape in declared]))
    if not source.type.startswith("IteratorGetNext"):
        return declared
    iterator = source.inputs[0]
    datasets = [op.inputs[0] for op in iterator.consumers() if op.type == "MakeIterator"]
    if iterator.op.type == "OneShotIterator":
        datasets = get_func_graph(iterator.op, None, iterator.op.get_attr("dataset_factory").name).outputs
    library = library_of(source.graph)
    return _filled(declared, _largest([_elements(dataset.op, library) for dataset in datasets]))


def declared_batch(source: tf.Operation) -> Bounds:
    if source.type == "IteratorGetNextAsOptional":
        return list(map(tf.TensorShape, source.get_attr("output_shapes")))
    return [tensor.shape for tensor in source.outputs]


def _elements(dataset: tf.Operation, library: Library) -> Bounds:
    """It is empty where not even the number of components is known."""
    if dataset.type == "Identity":
        return _elements(dataset.inputs[0].op, library)
    if "output_shapes" not in dataset.node_def.attr:
        return []
    declared = list(map(tf.TensorShape, dataset.get_attr("output_shapes")))
    if all(shape.is_fully_defined() for shape in declared):
        return declared
    given = [_elements(tensor.op, library) for tensor in dataset.inputs if tensor.dtype == tf.variant]
    found: Bounds = []
    if dataset.type.startswith(_SAME_ELEMENTS) and given and dataset.type != "RebatchDatasetV2":
        found = given[0]
    elif dataset.type.startswith(_BATCHERS):
        found = _stacked(dataset.inputs[1], given[0] or [shape[1:] for shape in declared])
    elif dataset.type.startswith(_MAPPERS):
        found = _mapped(dataset, given[0], library)
    elif dataset.type.endswith("MapAndBatchDataset"):
        found = _stacked(dataset.inputs[-3], _mapped(dataset, given[0], library) or [s[1:] for s in declared])
    elif dataset.type == "GeneratorDataset":  # That of one card under a strategy, which deals out another's batches.
        dealers = (own.op.inputs[0] for own in dataset.inputs if own.op.type == "MultiDeviceIteratorToStringHandle")
        starts = (op for own in dealers for op in own.consumers() if op.type == "MultiDeviceIteratorInit")
        found = _largest([_elements(op.inputs[0].op, library) for op in dict.fromkeys(starts)])
    elif dataset.type == "RebatchDatasetV2" and (sizes := tf.get_static_value(dataset.inputs[1])) is not None:
        found = [tf.TensorShape([sizes.max()]).concatenate(shape[1:]) for shape in given[0]]
    elif dataset.type == "ZipDataset" and all(given):
        found = [shape for own in given for shape in own]
    elif dataset.type == "ConcatenateDataset":
        found = _largest(given)
    return _filled(declared, found)


def _filled(declared: Bounds, found: Bounds) -> Bounds:
    """What is declared holds, as when a batch is padded to a fixed length."""

    def filled(own: tf.TensorShape, other: tf.TensorShape) -> tf.TensorShape:
        if own.rank is None or own.rank != other.rank:
            return other if own.rank is None else own
        return tf.TensorShape([b if a is None else a for a, b in zip(own.as_list(), other.as_list(), strict=True)])

    return list(map(filled, declared, found)) if len(found) == len(declared) else declared


def _stacked(batch_size: tf.Tensor, elements: Bounds) -> Bounds:
    return [tf.TensorShape([tf.get_static_value(batch_size)]).concatenate(shape) for shape in elements]


def _largest(choices: Sequence[Bounds]) -> Bounds:
    def largest(*ways: tf.TensorShape) -> tf.TensorShape:
        if any(shape.rank is None or shape.rank != ways[0].rank for shape in ways):
            return tf.TensorShape(None)
        sides = zip(*(shape.as_list() for shape in ways), strict=True)
        return tf.TensorShape([None if None in sizes else max(sizes) for sizes in sides])

    return list(map(largest, *choices)) if choices else []


def _mapped(dataset: tf.Operation, elements: Bounds, library: Library) -> Bounds:
    """Has TensorFlow infer what the function makes of the largest element, with the calls inside it inlined."""
    function = library.get(dataset.get_attr("f").name)
    if function is None or not elements:
        return []
    captured = [tensor.shape for tensor in dataset.inputs[1 : 1 + len(dataset.get_attr("Targuments"))]]
    signature = function.signature
    arguments = [
        Node(own.name, "Placeholder").with_attrs(dtype=tf.as_dtype(own.type), shape=shape)
        for own, shape in zip(signature.input_arg, elements + captured, strict=True)
    ]
    call = Node(f"{SCOPE}_call", signature.name, tuple(node.output() for node in arguments))
    results = tuple(map(call.output, range(len(signature.output_arg))))
    step = Step({node.name: node for node in (*arguments, call)}, library, dataset.graph, results=results)
    try:
        return shapes.partial_shapes(optimize.inline(step, keeps_xla=False), results)
    except ValueError:  # No element has the largest size in every dimension at once.
        return []
