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

INSTRUCTIONS = "Handle the ticket with one tool. Then reply close if all is well, or else escalate."
OUTCOMES = {
    "check_payment": ("paid correctly", "billing error"),
    "track_parcel": ("arriving soon", "parcel lost"),
    "cancel_order": ("cancelled", "too late to cancel"),
}
PARAMETERS = {"type": "object", "properties": {"order": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in OUTCOMES]


def run_tool(name: str, order: object) -> str:
    """Return what the shop's system would, in which half of the orders have a problem."""
    return OUTCOMES[name][zlib.crc32(str(order).encode()) % 2] if name in OUTCOMES else "no such tool"


def triage(ticket: str, client: OpenAI, model: str) -> dict[str, str]:
    """Handle a ticket, and return the tool that was used, on which order, and the decision."""
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": ticket}]
    options = {"model": model, "tools": TOOLS, "temperature": 0, "max_tokens": 40}
    reply = client.chat.completions.create(messages=messages, **options).choices[0].message
    if len(reply.tool_calls or []) != 1:
        return {"tool": "", "order": "", "decision": "escalate"}
    [call] = reply.tool_calls
    tool, order = call.function.name, json.loads(call.function.arguments).get("order")
    messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": run_tool(tool, order)}]
    reply = client.chat.completions.create(messages=messages, **options).choices[0].message
    return {"tool": tool, "order": str(order), "decision": (reply.content or "").strip()}


if __name__ == "__main__":
    provider = OpenAI()
    with Path(sys.argv[1]).open(encoding="utf-8") as file, ThreadPoolExecutor(32) as threads:
        tickets = [row["ticket"] for row in csv.DictReader(file)]
        for answer in threads.map(lambda ticket: triage(ticket, provider, "production"), tickets):
            print(*answer.values())
