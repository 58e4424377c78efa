"""One process of `make bench-card`. It does what each line of its input asks, and answers with a line of JSON."""

from __future__ import annotations

import json
import os
import queue
import sys
import threading
import traceback

import mtflms
from mtflms.compat.removed import prefer_keras_2
from mtflms.launcher.software_cards import SoftwareCards


def _start(cards: SoftwareCards) -> object:
    prefer_keras_2()
    cards.install()
    from benchmarks.card_tasks import Tasks

    return Tasks(is_emulated=bool(cards.sizes_bytes))


def _failure(error: Exception) -> str:
    """One line. The traceback goes to the log."""
    traceback.print_exc()
    text = " ".join(str(error).split())
    if type(error).__name__ == "ResourceExhaustedError" or "Dst tensor is not initialized" in text:
        return "out of memory"
    return text[:400] if isinstance(error, mtflms.MtflmsError) else f"{type(error).__name__}: {text[:400]}"


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What TensorFlow and mtflms print must not be taken for an answer.
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)  # The benchmark is gone, even if it was killed, and this must not keep the card.

    threading.Thread(target=listen, daemon=True).start()
    tasks = None
    while True:
        name, *arguments = json.loads(requests.get())
        try:
            tasks = tasks or _start(SoftwareCards(*json.loads(sys.argv[1])))
            answer = {"result": getattr(tasks, name)(*arguments)}
        except Exception as error:
            answer = {"failure": _failure(error)}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
