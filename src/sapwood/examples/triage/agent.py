"""A ticket-triage agent on the ordinary OpenAI client. It knows nothing about Sapwood.

`python agent.py tickets.csv` sends each ticket to the provider that OPENAI_BASE_URL names.
"""

import csv
import json
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai import OpenAI

INSTRUCTIONS = (
    "Look up the ticket's order, then name its queue. Payment problems: billing. "
    "Order not received: tracking if in transit, claims if delivered. "
    "Order not wanted: cancellations if in transit, returns if delivered."
)
PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "find_order", "parameters": PARAMETERS}}]


def find_order(number: object) -> str:
    """Return an order's status, as a shop's database would."""
    return "delivered" if zlib.crc32(str(number).encode()) % 2 else "in transit"


def triage(ticket: str, client: OpenAI, model: str) -> dict[str, str]:
    """Return the order that a ticket is about, and the queue that it belongs in."""
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": ticket}]
    options = {"model": model, "tools": TOOLS, "temperature": 0, "max_tokens": 40}
    reply = client.chat.completions.create(messages=messages, **options).choices[0].message
    if not reply.tool_calls:
        return {"order": "", "queue": (reply.content or "").strip()}
    messages.append(reply)
    for call in reply.tool_calls:
        number = json.loads(call.function.arguments).get("number")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": find_order(number)})
    reply = client.chat.completions.create(messages=messages, **options).choices[0].message
    return {"order": str(number), "queue": (reply.content or "").strip()}


if __name__ == "__main__":
    provider = OpenAI()
    with Path(sys.argv[1]).open(encoding="utf-8") as file, ThreadPoolExecutor(32) as threads:
        tickets = [row["ticket"] for row in csv.DictReader(file)]
        for answer in threads.map(lambda ticket: triage(ticket, provider, "production"), tickets):
            print(answer["order"], answer["queue"])
