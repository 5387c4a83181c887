"""`sapwood chat`."""

import os
import sys
from collections.abc import Iterator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from sapwood.cli.arguments import AsJson, Assignments, ModelOrRun, Quiet
from sapwood.cli.reporting import handling_errors, report
from sapwood.contracts.episodes import DEFAULT_ROLE, Call
from sapwood.contracts.errors import InputError, Refused, suggest
from sapwood.contracts.messages import Message, Part, content_of, image_part

if TYPE_CHECKING:
    from sapwood.gateway.calls import Ask, Chat

START_OVER, SHOW = "/clear", "/image "


def chat(
    source: ModelOrRun,
    assignments: Assignments = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    role: Annotated[str, typer.Option(help="The role that answers.")] = DEFAULT_ROLE,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.", show_default="the run's")] = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Talk to a model, or to a run's latest checkpoint. Each line of input is a turn."""
    from sapwood.api.weights import find_weights
    from sapwood.gateway.calls import Ask
    from sapwood.manifest.loading import parse_overrides
    from sapwood.runs.progress import open_display, printable
    from sapwood.training.interrupts import Interrupted, run_to_end

    screen, interactive = sys.stderr if as_json else sys.stdout, sys.stdin.isatty()
    opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    messages, images = opening, list[Part]()
    with handling_errors(as_json):
        heat = [] if temperature is None else [{"sampling": {"temperature": temperature}}]
        weights = find_weights(source, [*parse_overrides(assignments or ()), *heat])
        if (roles := weights.manifest.roles) and role not in {DEFAULT_ROLE, *roles}:
            raise InputError(f'{source} has no role "{role}". {suggest(role, roles)}')
        with open_display(quiet) as display:
            display.activity("loading the model")
            model = run_to_end(weights.open_chat())
        for line in _lines(interactive):
            if line == START_OVER:
                messages, images = opening, []
                continue
            try:
                if line.startswith(SHOW):
                    images.append(_image(line.removeprefix(SHOW).strip()))
                    continue
                asked, images = [*messages, {"role": "user", "content": content_of([*images, line])}], []
                messages = [*asked, run_to_end(_answer(model, Ask(asked, role=role), screen)).message]
            except Refused as refusal:
                full = refusal.code == "context_length_exceeded"
                problem = f"{refusal} Say less, or start over with {START_OVER}." if full else str(refusal)
                if not interactive:
                    raise InputError(problem) from None
                print(printable(problem))
            except Interrupted as interruption:  # at a keyboard, Ctrl-C takes back the turn
                if not interactive or interruption.forced or interruption.exit_code != 130:
                    raise
    if as_json:
        report(True, {"messages": messages}, "")


def _image(name: str) -> Part:
    from sapwood.data.image_values import url_of

    if url := url_of(os.path.expanduser(name), [Path()]):  # noqa: PTH111
        return image_part(url)
    raise Refused(f"There is no image file {name}.")


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        print(f"{SHOW}FILE adds an image to your next line, {START_OVER} starts over, and Ctrl-D leaves.")
    with suppress(KeyboardInterrupt):
        while True:
            print("> " * interactive, end="", flush=True)
            if not (line := sys.stdin.buffer.readline()):
                break
            if text := line.decode(errors="replace").rstrip("\r\n"):
                yield text
    print(end="\n" * interactive)


async def _answer(model: "Chat", ask: "Ask", screen: TextIO) -> Call:
    """Shows the reply as it comes. Reasoning goes to stderr."""
    from sapwood.gateway.calls import Delta, Finished
    from sapwood.runs.progress import printable

    async with aclosing(model.answer(ask)) as events:
        async for event in events:
            if isinstance(event, Delta):
                print(printable(event.reasoning), end="", file=sys.stderr, flush=True)
                print(printable(event.content), end="", file=screen, flush=True)
            elif isinstance(event, Finished):
                [call] = event.calls
    print(file=screen, flush=True)
    if call.finish_reason == "length":
        limits = "sampling.max_tokens or the end of the context"
        print(f"(cut off after {call.reply_tokens} tokens, by {limits})", file=sys.stderr)
    return call
