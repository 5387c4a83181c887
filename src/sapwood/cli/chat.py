"""The `sapwood chat` command: a terminal chat with a local model or a deployment."""

import os
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from sapwood.cli.arguments import Address, AsJson, Latest, OverridesArgument, Quiet
from sapwood.cli.reporting import exit_on_error, printable, report
from sapwood.core.episodes import DEFAULT_ROLE
from sapwood.core.errors import InputError, InvalidRequestError, suggest
from sapwood.core.messages import ContentPart, Message, content_of, image_part

if TYPE_CHECKING:
    from sapwood.api.chat import ServerChatClient
    from sapwood.gateway.protocol import ChatSession
    from sapwood.runs.checkpoint_rule import ChosenCheckpoint

Answer = Callable[[list[Message], TextIO], Coroutine[None, None, Message]]
"""Streams the reply to a conversation to the output, with its reasoning on stderr."""
_CLEAR, _IMAGE = "/clear", "/image "


def chat(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|RUN|DEPLOYMENT", help="A model, a run, a deployment, or a server's URL."
        ),
    ],
    assignments: OverridesArgument = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    role: Annotated[str, typer.Option(help="The role that answers.")] = DEFAULT_ROLE,
    temperature: Annotated[
        float | None, typer.Option(help="The sampling temperature. 0 is greedy.", show_default="the run's")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="SAPWOOD_API_KEY", help="A deployment's API key.")
    ] = None,
    address: Address = None,
    latest: Latest = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Chat with a model, a run's best checkpoint or a deployment. Each line of input is a turn."""
    from sapwood.core.interrupts import Interrupted, run_to_end
    from sapwood.runs.checkpoint_rule import checkpoint_keys

    output, interactive = sys.stderr if as_json else sys.stdout, sys.stdin.isatty()
    opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    messages, images = opening, list[ContentPart]()
    chosen = None
    with exit_on_error(as_json):
        if url := _url_of(source, address):
            from sapwood.api.chat import ServerChatClient

            if assignments or latest:
                raise InputError(
                    f"{source} is running, and takes no overrides or --latest. Give them to `sapwood deploy`."
                )
            answer: Answer = partial(_answer_remotely, ServerChatClient(url, api_key, role, temperature))
        else:
            answer, chosen = _load_model(source, assignments or [], role, temperature, latest, quiet)
        for line in _lines(interactive):
            if line == _CLEAR:
                messages, images = opening, []
                continue
            try:
                if line.startswith(_IMAGE):
                    images.append(_image(line.removeprefix(_IMAGE).strip()))
                    continue
                prompt, images = [*messages, {"role": "user", "content": content_of([*images, line])}], []
                messages = [*prompt, run_to_end(answer(prompt, output))]
            except InvalidRequestError as refusal:
                full = refusal.code == "context_length_exceeded"
                problem = f"{refusal} Say less, or start over with {_CLEAR}." if full else str(refusal)
                if not interactive:
                    raise InputError(problem) from None
                print(printable(problem))
            except Interrupted as interruption:  # at a keyboard, Ctrl-C takes back the turn
                if not interactive or interruption.forced or interruption.exit_code != 130:
                    raise
    if as_json:
        report(True, {"messages": messages, **checkpoint_keys(chosen)}, "")


def _url_of(source: str, address: str | None) -> str | None:
    """Return the URL of a server or a deployment, or None if `source` is a model to load here.

    A bare name is a deployment's if a cluster is configured and no local folder has that name.
    """
    from sapwood.cluster.ray_dashboard import configured_address

    if source.startswith(("http://", "https://")):
        return source
    if "/" in source or os.path.exists(source) or not (address or configured_address()):  # noqa: PTH110
        return None
    from sapwood.api.chat import deployment_url

    return deployment_url(source, address)


def _load_model(
    source: str, assignments: list[str], role: str, temperature: float | None, latest: bool, quiet: bool
) -> tuple[Answer, "ChosenCheckpoint | None"]:
    from sapwood.config.loading import parse_overrides
    from sapwood.core.interrupts import run_to_end
    from sapwood.runs.progress import open_display
    from sapwood.serving.model_source import find_model

    sampling = [] if temperature is None else [{"sampling": {"temperature": temperature}}]
    weights = find_model(source, [*parse_overrides(assignments), *sampling], latest=latest)
    if (roles := weights.manifest.roles) and role not in {DEFAULT_ROLE, *roles}:
        raise InputError(f'{source} has no role "{role}". {suggest(role, roles)}')
    with open_display(quiet) as display:
        if weights.chosen:
            weights.chosen.announce()
        display.activity("loading the model")
        return partial(_answer_locally, run_to_end(weights.open_chat()), role), weights.chosen


def _image(name: str) -> ContentPart:
    from sapwood.data.images.conversion import image_to_url

    if url := image_to_url(os.path.expanduser(name), [Path()]):  # noqa: PTH111
        return image_part(url)
    raise InvalidRequestError(f"There is no image file {name}.")


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        print(f"{_IMAGE}FILE adds an image to your next line, {_CLEAR} starts over, and Ctrl-D leaves.")
    with suppress(KeyboardInterrupt):
        while True:
            print("> " * interactive, end="", flush=True)
            if not (line := sys.stdin.buffer.readline()):
                break
            if text := line.decode(errors="replace").rstrip("\r\n"):
                yield text
    print(end="\n" * interactive)


async def _answer_locally(
    model: "ChatSession", role: str, messages: list[Message], output: TextIO
) -> Message:
    from sapwood.gateway.protocol import ChatRequest, StreamDelta, StreamEnd

    async with aclosing(model.stream(ChatRequest(messages, role=role))) as events:
        async for event in events:
            if isinstance(event, StreamDelta):
                _show(event.reasoning, event.content, output)
            elif isinstance(event, StreamEnd):
                [call] = event.calls
    print(file=output, flush=True)
    if call.finish_reason == "length":
        limits = "sampling.max_tokens or the end of the context"
        print(f"(cut off after {call.reply_tokens} tokens, by {limits})", file=sys.stderr)
    return call.message


async def _answer_remotely(endpoint: "ServerChatClient", messages: list[Message], output: TextIO) -> Message:
    pieces = []
    async with aclosing(endpoint.stream(messages)) as stream:
        async for piece in stream:
            _show(piece[0], piece[1], output)
            pieces.append(piece)
    print(file=output, flush=True)
    if pieces[-1][2] == "length":
        print("(cut off by sampling.max_tokens or the end of the context)", file=sys.stderr)
    return {"role": "assistant", "content": "".join(piece[1] for piece in pieces)}


def _show(reasoning: str, content: str, output: TextIO) -> None:
    print(printable(reasoning), end="", file=sys.stderr, flush=True)
    print(printable(content), end="", file=output, flush=True)
