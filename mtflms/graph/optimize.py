"""Has TensorFlow's own Grappler optimize a Step, as a session or a function would before it first runs.

Note [Grappler]: it would undo a plan. Its arithmetic drops the edges of an op that it simplifies, its pruning merges a
repeat with its original, and its memory pass adds swaps of its own. So it goes first, with the user's options, and
what runs afterwards is left exactly as the plan made it. Only two things are taken from it: that memory pass, and
the folding of a large mask or block of zeros into a constant, which would stay on the card for good.
"""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping

import tensorflow.compat.v1 as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.device_properties_pb2 import DeviceProperties, NamedDevice
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.python.grappler import cluster, tf_optimizer

from mtflms.errors import ConfigError
from mtflms.graph.nodes import Node, Nodes, producer, renamed
from mtflms.graph.op_types import BRANCHES, WHILES, runs_a_function
from mtflms.graph.placer import host_of
from mtflms.graph.step import Library, Step, called_by

COMPILED = "_XlaMustCompile"

_INTERFACE = "api_implements"
_SERIAL = re.compile(r"(/(?:then|else|body|cond|branch\d+))/_\d+(?=/)")  # Inlining numbers each body that it meets.
_BODIES = {"then_branch": "then/", "else_branch": "else/", "cond": "cond/", "body": "body/", "f": ""}
_TRUSTED_FEED = "InfeedDequeue"  # It has a Placeholder's attributes, and Grappler believes its shape.


def inline(step: Step, keeps_xla: bool) -> Step:
    """Inlines each call, branch and loop. With `keeps_xla`, a function that is to be compiled stays a call.

    A node from a function is named for the way to it, as in 'while/body/MatMul', whatever else the step holds.
    """
    if not any(runs_a_function(node.op) for node in step.nodes.values()):
        return step
    library = {name: _inlinable(step.library[name], keeps_xla) for name in called_by(step.nodes.values(), step.library)}
    nodes = {name: _to_inline(node, keeps_xla) for name, node in step.nodes.items()}
    result = _grappled(dataclasses.replace(step, nodes=nodes, library=library), _only("function"), {})
    made = {node.name: Node.of(node) for node in result.node}
    plain = {name: _SERIAL.sub(r"\1", name) for name in made if not name.startswith("Func/")}
    plain = {name: new for new, name in {new: name for name, new in plain.items() if new not in made}.items()}
    return _with_result(
        step, [renamed(node, plain) for node in made.values()], result, _paths(step.nodes.values(), step.library, "")
    )


def optimize(step: Step, config: tf.ConfigProto, capabilities: Mapping[str, str]) -> Step:
    """`capabilities` are the cards' compute capabilities, such as '9.0', by name. See Note [Grappler]."""
    if config.graph_options.rewrite_options.disable_meta_optimizer:
        return step
    config = copy.deepcopy(config)
    options = config.graph_options.rewrite_options
    options.memory_optimization = RewriterConfig.MANUAL  # Off, but for letting an Assign adopt its input.
    options.experimental_disable_compressed_tensor_optimization = True
    result = _grappled(step, config, capabilities)
    # It turns the addition of zeros to a ref variable into an Identity, though a reader may need the ref.
    refs = {name for name, node in step.nodes.items() if node.op in ("AssignAdd", "AssignSub")}
    nodes = (
        n._replace(op="RefIdentity") if n.op == "Identity" and n.name in refs else n for n in map(Node.of, result.node)
    )
    return _with_result(step, nodes, result, step.nodes)


def has_implementations(step: Step) -> bool:
    return any(_INTERFACE in step.library[name].attr for name in called_by(step.nodes.values(), step.library))


def choose_implementations(step: Step, config: tf.ConfigProto, capabilities: Mapping[str, str]) -> Step:
    """Has Grappler choose among the functions that implement one interface. They can then be inlined like any other."""
    own = config.graph_options.rewrite_options
    if not (own.disable_meta_optimizer or own.implementation_selector == RewriterConfig.OFF):
        result = _grappled(step, _only("implementation_selector"), capabilities)
        step = _with_result(step, map(Node.of, result.node), result, step.nodes)
    library = {name: copy.deepcopy(function) for name, function in step.library.items() if _INTERFACE in function.attr}
    for function in library.values():
        del function.attr[_INTERFACE]
    return dataclasses.replace(step, library={**step.library, **library})


def _only(optimizer: str) -> tf.ConfigProto:
    options = RewriterConfig(optimizers=[optimizer], meta_optimizer_iterations=RewriterConfig.ONE, min_graph_nodes=-1)
    return tf.ConfigProto(graph_options=tf.GraphOptions(rewrite_options=options))


def _grappled(step: Step, config: tf.ConfigProto, capabilities: Mapping[str, str]) -> tf.GraphDef:
    trusted = step.feeds if step.has_static_feeds else ()
    nodes = [
        node._replace(op=_TRUSTED_FEED) if node.op == "Placeholder" and name in trusted else node
        for name, node in step.nodes.items()
    ]
    meta_graph = tf.MetaGraphDef(graph_def=step.as_graph_def(nodes))
    meta_graph.collection_def["train_op"].node_list.value.extend(step.fetched)
    name = hashlib.sha256(repr(step.fetched).encode()).hexdigest()[:8]  # It goes into the names of new functions.
    try:
        result = tf_optimizer.OptimizeGraph(config, meta_graph, False, name.encode(), _cluster(capabilities))
    except (ValueError, tf.errors.OpError) as error:
        raise ConfigError(f"TensorFlow cannot optimize the step: {str(error).strip().splitlines()[0]}") from None
    for node in result.node if trusted else ():
        if node.op == _TRUSTED_FEED and node.name in trusted:
            node.op = "Placeholder"
    return result


def _cluster(capabilities: Mapping[str, str]) -> cluster.Cluster:
    """Describes the cards, without opening them. Mixed precision, fusions and the layout depend on what they are."""
    build = tf.sysconfig.get_build_info()
    major, minor = map(int, [*str(build.get("cuda_version", "0")).split("."), "0"][:2])
    versions = {"cuda": str(1000 * major + 10 * minor), "cudnn": str(1000 * int(build.get("cudnn_version", 0)))}
    devices = {host_of(card): DeviceProperties(type="CPU") for card in capabilities or [""]}
    for card, capability in capabilities.items():
        devices[card] = DeviceProperties(
            type="GPU", vendor="NVIDIA", environment={"architecture": capability, **versions}
        )
    return cluster.Cluster(devices=[NamedDevice(name=name, properties=own) for name, own in devices.items()])


def _with_result(step: Step, nodes: Iterable[Node], result: tf.GraphDef, made_order: Iterable[str]) -> Step:
    """Grappler sorts the nodes its own way, and the planner starts from the order in which the model made them."""
    by_name = {node.name: node._replace(after=tuple(sorted(node.after))) for node in nodes}
    library = {function.signature.name: function for function in result.library.function} | dict(step.library)
    ordered = {name: by_name[name] for name in made_order if name in by_name} | by_name
    return dataclasses.replace(step, library=library).with_nodes(ordered)


def _paths(nodes: Iterable[Node], library: Library, prefix: str) -> Iterator[str]:
    """The names that the nodes have once they are inlined, in the order in which they were made."""
    for node in nodes:
        if runs_a_function(node.op):
            bodies = {scope: node.attrs[attr].func.name for attr, scope in _BODIES.items() if attr in node.attrs}
            bodies |= {f"branch{n}/": own.name for n, own in enumerate(node.attrs["branches"].list.func)}
            for scope, name in (bodies or {"": node.op}).items():
                inner = map(Node.of, library[name].node_def if name in library else ())
                yield from _paths(inner, library, f"{prefix}{node.name}/{scope}")
        yield prefix + node.name


def _inlinable(function: FunctionDef, keeps_xla: bool) -> FunctionDef:
    function = copy.deepcopy(function)
    if _INTERFACE in function.attr:  # Such as an LSTM, which Grappler swaps for cuDNN's once it has a device.
        function.attr["_noinline"].b = function.attr["_nospecialize"].b = True
    elif not (keeps_xla and is_compiled(function.attr)):
        for attr in (COMPILED, "_noinline"):
            function.attr.pop(attr, None)
    for node in function.node_def:
        if runs_a_function(node.op):
            marked = _to_inline(Node.of(node), keeps_xla)
            node.input.extend(f"^{name.partition(':')[0]}" for name in marked.after if f"^{name}" not in node.input)
            node.MergeFrom(tf.NodeDef(attr=marked.attrs))
            if COMPILED not in marked.attrs:
                node.attr.pop(COMPILED, None)
    return function


def _to_inline(node: Node, keeps_xla: bool) -> Node:
    """Marks a call so that Grappler inlines it as a session does, before it optimizes."""
    if not runs_a_function(node.op) or (keeps_xla and is_compiled(node.attrs)):
        return node
    mark = "_lower_using_switch_merge" if node.op in BRANCHES | WHILES else "_lower_as_multi_device_function"
    # With no control input, all that a call does would wait for all of its arguments.
    after = node.after or tuple(map(producer, node.inputs[:1]))
    return node.with_attrs(**{mark: True, COMPILED: None})._replace(after=after)


def is_compiled(attrs: Mapping[str, tf.AttrValue]) -> bool:
    return COMPILED in attrs and attrs[COMPILED].b


def compiled_functions(nodes: Nodes, library: Library) -> list[FunctionDef]:
    return [library[name] for name in called_by(nodes.values(), library) if is_compiled(library[name].attr)]
