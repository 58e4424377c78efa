"""Asks the tasks of a TensorFlow cluster about themselves, through the session's own target."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import tensorflow.compat.v1 as tf
from google.protobuf import empty_pb2, unknown_fields
from tensorflow.core.framework.device_attributes_pb2 import DeviceAttributes

from mtflms.devices.options import OwnGraph

_PATIENCE_SECONDS = 10
_MOST_LINES = 1 << 14


def task_of(device: str) -> str:
    """Such as '/job:worker/replica:0/task:1'. It is empty for a device that names no job."""
    spec = tf.DeviceSpec.from_string(device)
    return f"/job:{spec.job}/replica:{spec.replica or 0}/task:{spec.task or 0}" if spec.job else ""


@functools.cache
def _describe(address: str, incarnations: frozenset[int]) -> dict[str, str]:
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        reply = channel.unary_unary("/tensorflow.MasterService/ListDevices")(b"", timeout=_PATIENCE_SECONDS)
    # The wheel lacks the reply's message class. Its two fields are lists of devices: the master's, and the others'.
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(reply))
    devices = [DeviceAttributes.FromString(field.data) for field in fields if field.field_number in (1, 2)]
    return {device.name: device.physical_device_desc for device in devices}


def descriptions(target: str, incarnations: frozenset[int]) -> dict[str, str]:
    """What model each device is, which a Session does not pass on. `incarnations` tell a restarted cluster apart."""
    try:
        return _describe(target.removeprefix("grpc://"), incarnations) if target.startswith("grpc://") else {}
    except grpc.RpcError:  # A task that this session does not use is down.
        return {}


@contextlib.contextmanager
def kernel_files(target: str, config: tf.ConfigProto, task: str) -> Iterator[Callable[[Path], str]]:
    """Yields a function that returns a file of /proc or /sys as the task sees it, or nothing if it is not there."""
    with OwnGraph().as_default() as graph, tf.device(f"{task}/device:CPU:0"):
        # ReadFile trusts a file's size, which these give as 0. And tf.data's own classes would open this host's cards.
        path = tf.placeholder(tf.string, [])
        rows = tf.raw_ops.TextLineDataset(filenames=path, compression_type="", buffer_size=1 << 16)
        kinds = {"output_types": [tf.string], "output_shapes": [[None]]}
        batch = tf.raw_ops.BatchDataset(input_dataset=rows, batch_size=_MOST_LINES, **kinds)
        (lines,) = tf.raw_ops.DatasetToSingleElement(dataset=batch, **kinds)

    with tf.Session(target, graph, config) as session:

        def read(file: Path) -> str:
            try:
                return b"\n".join(session.run(lines, {path: str(file)})).decode(errors="replace").strip()
            except tf.errors.OpError:
                return ""

        yield read
