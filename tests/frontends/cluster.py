"""Two processes, each a task of two clusters: one of small cards, and one of large cards for stock.

Run it under tests/loopback.py, with the task's number and, as JSON, changes to the workload.
Task 0 starts task 1, trains, and answers.
"""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from mtflms import softgpu
from tests import loopback, processes

CARD_MIB = 12
PORTS = {"small": 2222, "large": 2232}
DEVICES = ("/job:worker/task:0/device:GPU:0", "/job:worker/task:1/device:GPU:0")
STEPS = 5


def serve(task):
    softgpu.install([CARD_MIB, 256])
    import tensorflow.compat.v1 as tf

    import mtflms

    mtflms.SwapHook()  # As `mtflms run` does for a server's program, it sets how the cards are opened.
    servers = []
    for card, port in enumerate(PORTS.values()):
        config = tf.ConfigProto()
        config.gpu_options.visible_device_list = str(card)
        config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
        cluster = {"worker": [f"localhost:{port}", f"localhost:{port + 1}"]}
        servers.append(tf.distribute.Server(cluster, task_index=task, config=config))
    return servers


def counters(card):
    """Since the last call."""
    found = softgpu.stats(card)._asdict()
    softgpu.reset()
    return found


def cases(other):
    import tensorflow.compat.v1 as tf

    import mtflms
    from benchmarks.trial import make_reference
    from mtflms.devices import cards, host_memory, tasks
    from mtflms.devices.options import with_exact_chunks
    from mtflms.doctor import host
    from mtflms.placement.slices import slice_findings
    from mtflms.runtime import journal
    from tests.graph import child, runs, transformers

    def both_counters(card):
        print(card, file=other.stdin, flush=True)
        return [counters(card), json.loads(other.stdout.readline())]

    workload = transformers.TINY.but(mesh="model:2", devices=DEVICES, **({"batch": 16} | json.loads(sys.argv[2])))
    graph, graph_def, names = transformers.built(workload, 1)

    config = with_exact_chunks(tf.ConfigProto(allow_soft_placement=True, isolate_session_state=True))

    def train(cluster, swap):
        card = list(PORTS).index(cluster)
        with transformers.imported(graph_def).as_default() as own:
            train_op, loss, *setting_up = map(own.as_graph_element, names)
            if swap:
                mtflms.SwapHook(swap, [train_op, loss]).begin()
            else:
                make_reference(train_op)
            with tf.Session(f"grpc://localhost:{PORTS[cluster]}", config=config) as session:
                for op in setting_up:
                    session.run(op)
                metadata = tf.RunMetadata()
                options = tf.RunOptions(output_partition_graphs=True)
                losses = [session.run([train_op, loss], options=options, run_metadata=metadata)[1]]
                both_counters(card)
                before = loopback.sent_bytes()
                losses += [session.run([train_op, loss])[1] for _ in range(STEPS - 1)]
                found = {"results": losses, "network_bytes": loopback.sent_bytes() - before}
                found |= {"cards": both_counters(card), "copies": copies(metadata.partition_graphs)}
        return found | {"report": runs.summary(journal.latest()) if swap else None}

    found = {"stock": train("large", None), "ours": train("small", mtflms.SwapConfig())}
    # On a link that it measures as slow, the planner recomputes all and swaps nothing.
    found["swapping"] = train("large", mtflms.SwapConfig(f"{CARD_MIB}MiB", recompute=False))
    target = f"grpc://localhost:{PORTS['small']}"
    for task in ("/job:worker/replica:0/task:0", "/job:worker/replica:0/task:1"):
        machine, free_bytes = host_memory._free_ram(target, config.SerializeToString(), task)
        with tasks.kernel_files(target, config, task) as read:
            process_id = host.read_counters(Path("/proc/self/status"), read)["Pid"]
        for name, value in (("machines", machine), ("free_bytes", free_bytes), ("process_ids", process_id)):
            found.setdefault(name, []).append(value)
    mesh = SimpleNamespace(mesh_to_impl={0: SimpleNamespace(_devices=[DEVICES[0], "/job:worker/task:2"])})
    (fault,) = slice_findings(mesh, cards.open_cards(f"grpc://localhost:{PORTS['small'] + 1}", config))
    found["no_card"] = dataclasses.asdict(fault)
    found["short_host"] = child.refusal(train, "small", mtflms.SwapConfig(host_budget="1MiB", recompute=False))
    found["rewrite"] = child.refusal(mtflms.rewrite, graph.as_graph_element(names[0]))
    return found


def copies(partition_graphs):
    """For each copy back to a card of a tensor that was swapped out: the devices of the copy out and of the copy in."""
    nodes = {node.name: node for graph in partition_graphs for node in graph.node}
    sent = {node.attr["tensor_name"].s: node for node in nodes.values() if node.op in ("_Send", "_HostSend")}
    pairs = []
    for node in (node for node in nodes.values() if node.op == "_CopyFromHostToGpu"):
        source = nodes[node.input[0].partition(":")[0]]
        if source.op in ("_Recv", "_HostRecv"):
            source = nodes[sent[source.attr["tensor_name"].s].input[0].partition(":")[0]]
        if source.op == "_CopyFromGpuToHost":
            pairs.append([source.device, node.device])
    return pairs


if __name__ == "__main__":
    if sys.argv[1] == "1":
        running = serve(1)
        for line in sys.stdin:
            print(json.dumps(counters(int(line))), flush=True)
    else:
        command = [sys.executable, "-m", __spec__.name, "1"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as second:
            running = serve(0)
            processes.answer(cases(second))
