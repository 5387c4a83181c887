"""Writes the data files beside this one. Only new_tickets.csv has the held-out phrasings."""

import csv
import json
import random
import tomllib
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

from agent import INSTRUCTIONS, TOOLS, find_order

HERE = Path(__file__).parent
STATUSES = ("in transit", "delivered")
QUEUES = {
    "payment": ("billing", "billing"),
    "missing": ("tracking", "claims"),
    "unwanted": ("cancellations", "returns"),
}
rng = random.Random(0)
numbers = iter(rng.sample(range(1000, 10000), 9000))


def make_tickets(phrasings: list[tuple[str, str]], count: int) -> list[dict[str, Any]]:
    """Make tickets in a random order, which use each phrasing with each status in turn."""
    cases = [*product(phrasings, STATUSES)]
    rng.shuffle(cases)
    tickets = []
    for (intent, phrasing), status in islice(cycle(cases), count):
        order = next(number for number in numbers if find_order(number) == status)
        queue = QUEUES[intent][STATUSES.index(status)]
        tickets.append({"ticket": phrasing.format(order), "order": order, "queue": queue})
    return tickets


def demonstration(ticket: dict[str, Any]) -> dict[str, Any]:
    """Make the conversation in which a ticket is handled correctly."""
    call = {"name": "find_order", "arguments": {"number": ticket["order"]}}
    messages = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": ticket["ticket"]},
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": find_order(ticket["order"])},
        {"role": "assistant", "content": ticket["queue"]},
    ]
    return {"messages": messages, "tools": TOOLS}


def write_csv(name: str, tickets: list[dict[str, Any]], columns: list[str]) -> None:
    """Write some of the tickets' columns."""
    with (HERE / name).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(tickets)


if __name__ == "__main__":
    by_intent = tomllib.loads((HERE / "phrasings.toml").read_text())
    new = [(intent, text) for intent, texts in by_intent.items() for text in texts[2::3]]
    seen = [
        (intent, text) for intent, texts in by_intent.items() for text in texts if (intent, text) not in new
    ]
    rows = (json.dumps(demonstration(ticket)) + "\n" for ticket in make_tickets(seen, 2 * len(seen)))
    (HERE / "demonstrations.jsonl").write_text("".join(rows))
    write_csv("traffic.csv", make_tickets(seen, 2 * len(seen)), ["ticket"])
    write_csv("tickets.csv", make_tickets(seen, 2 * len(seen)), ["ticket", "order", "queue"])
    write_csv("new_tickets.csv", make_tickets(new, 2 * len(new)), ["ticket", "order", "queue"])
