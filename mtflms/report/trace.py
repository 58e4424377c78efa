"""The predicted step in the Trace Event format, which Perfetto opens: a process a card, a thread a stream."""

from __future__ import annotations

import json
import math
from typing import Any

from mtflms.report.model import Report, Span
from mtflms.report.sharing import shareable

STREAMS = {"compute": "compute", "to_host": "copy to host", "to_device": "copy to card"}
_THREADS = {stream: number for number, stream in enumerate(STREAMS, start=1)}


def dumps(report: Report) -> str:
    """Returns the trace, with times rounded to the nanosecond."""
    events: list[dict[str, object]] = []
    for card, device in enumerate(shareable(report).devices, start=1):
        # Perfetto takes a thread id to be unique across processes.
        process = 10 * card
        label = f"{device.name}{' (software card)' if device.emulated else ''}, predicted step"
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": label}})
        for stream, name in STREAMS.items():
            thread = process + _THREADS[stream]
            events.append({"ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": {"name": name}})
        events += (_event(span, process) for span in device.spans if math.isfinite(span.start_seconds + span.seconds))
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}, separators=(",", ":"))


def _event(span: Span, process: int) -> dict[str, object]:
    # Both ends are rounded, not the length: Perfetto drops a slice that overlaps its neighbour.
    start_ns, end_ns = round(span.start_seconds * 1e9), round((span.start_seconds + span.seconds) * 1e9)
    return {
        "ph": "X",
        "name": span.name,
        "cat": "recomputed" if span.recomputed else span.stream,
        "pid": process,
        "tid": process + _THREADS[span.stream],
        "ts": start_ns / 1e3,
        "dur": (end_ns - start_ns) / 1e3,
    }


def spans_by_card(trace: Any) -> dict[int, list[Span]]:
    """Reads a parsed trace back: the spans of each card, by its place in `Report.devices`."""
    streams: dict[int, Any] = {number: stream for stream, number in _THREADS.items()}
    spans: dict[int, list[Span]] = {}
    for event in trace["traceEvents"]:
        if event["ph"] == "X":
            start_seconds, seconds = (round(event[key] * 1e3) / 1e9 for key in ("ts", "dur"))
            stream = streams[event["tid"] - event["pid"]]
            span = Span(str(event["name"]), stream, start_seconds, seconds, event["cat"] == "recomputed")
            spans.setdefault(event["pid"] // 10 - 1, []).append(span)
    return spans
