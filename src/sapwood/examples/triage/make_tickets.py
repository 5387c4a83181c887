"""Writes the data files beside this one. A quarter of the phrasings are in new_tickets.csv alone."""

import csv
import json
import random
import tomllib
from pathlib import Path
from typing import Any

from agent import INSTRUCTIONS, OUTCOMES, TOOLS, run_tool

HERE = Path(__file__).parent
DECISIONS = ("close", "escalate")
rng = random.Random(0)
orders = iter(rng.sample(range(1000, 10000), 9000))


def make_tickets(phrasings: list[tuple[str, str]], count: int) -> list[dict[str, Any]]:
    """Make a ticket of each of `count` random phrasings."""
    tickets = []
    for tool, phrasing in rng.sample(phrasings, count):
        order = next(orders)
        decision = DECISIONS[OUTCOMES[tool].index(run_tool(tool, order))]
        tickets.append({"ticket": phrasing.format(order), "tool": tool, "order": order, "decision": decision})
    return tickets


def demonstration(ticket: dict[str, Any]) -> dict[str, Any]:
    """Make the conversation in which a ticket is handled correctly."""
    call = {"name": ticket["tool"], "arguments": {"order": ticket["order"]}}
    messages = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": ticket["ticket"]},
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": run_tool(ticket["tool"], ticket["order"])},
        {"role": "assistant", "content": ticket["decision"]},
    ]
    return {"messages": messages, "tools": TOOLS}


def write_csv(name: str, tickets: list[dict[str, Any]], columns: list[str]) -> None:
    """Write some of the tickets' columns."""
    with (HERE / name).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(tickets)


if __name__ == "__main__":
    by_tool = tomllib.loads((HERE / "phrasings.toml").read_text())
    new = [(tool, text) for tool, texts in by_tool.items() for text in rng.sample(texts, len(texts) // 4)]
    seen = [(tool, text) for tool, texts in by_tool.items() for text in texts if (tool, text) not in new]
    rows = (json.dumps(demonstration(ticket)) + "\n" for ticket in make_tickets(seen, 144))
    (HERE / "demonstrations.jsonl").write_text("".join(rows))
    write_csv("traffic.csv", make_tickets(seen, len(seen)), ["ticket"])
    write_csv("tickets.csv", make_tickets(seen, 128), ["ticket", "tool", "order", "decision"])
    write_csv("new_tickets.csv", make_tickets(new, len(new)), ["ticket", "tool", "order", "decision"])
