"""Time and peak memory of reading logs of two sizes as demonstrations: `python benchmarks/logs.py`."""

import json
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measuring import machine, measure

from sapwood.data.recorded.selection import RowUse
from sapwood.data.tasks import read_tasks

TURNS = 4
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("find", "open")]


def conversation(kind: str, rng: random.Random) -> Iterator[dict[str, Any]]:
    """Yield the rows of one conversation, each of which repeats the turns before it."""

    def said(role: str) -> dict[str, Any]:
        text = rng.randbytes(250).hex()
        content = {"content": text} if kind == "requests" else {"parts": [{"type": "text", "content": text}]}
        return {"role": role, **content}

    messages, trace = [said("system")], rng.randbytes(16).hex()
    for turn in range(1, TURNS + 1):
        messages.append(said("user"))
        reply = said("assistant")
        if kind == "requests":
            yield {
                "request": {"messages": messages, "tools": TOOLS},
                "response": {"choices": [{"message": reply}]},
            }
        else:
            values = {"input.messages": messages, "output.messages": [reply], "tool.definitions": TOOLS}
            pairs = [
                {"key": f"gen_ai.{key}", "value": {"stringValue": json.dumps(values[key])}} for key in values
            ]
            span = {"traceId": trace, "spanId": f"{turn:016x}", "attributes": pairs}
            yield {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}
        messages.append(reply)


def read(path: str) -> list[float]:
    started = time.process_time()
    episodes = len(read_tasks(path, "tasks.train", use=RowUse(as_demonstrations=True)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return [episodes, time.process_time() - started, peak]


def main() -> None:
    print(machine())
    print("| Log | File | Episodes | Open | Peak memory |\n|---|---|---|---|---|")
    for kind in ("requests", "spans"):
        for megabytes in (10, 100):
            with tempfile.TemporaryDirectory() as folder:
                with (path := Path(folder, "log.jsonl")).open("w") as file:
                    rng = random.Random(0)
                    while file.tell() < megabytes * 1e6:
                        file.writelines(json.dumps(row) + "\n" for row in conversation(kind, rng))
                episodes, seconds, memory = measure(__file__, path).result
            print(
                f"| {kind} | {megabytes} MB | {episodes:,} | {seconds:.1f} s | {memory:.0f} MB |", flush=True
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(read(sys.argv[1])))
    else:
        main()
