"""A tokenizer in llama.cpp's terms, identified from its own definition and never from the model's name."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, TokenType

from sapwood.core.errors import InputError
from sapwood.gateway.templates.chat_template import ChatTemplate
from sapwood.gateway.vocabulary import any_of

log = logging.getLogger(__name__)
_SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_CONTRACTIONS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _CONTRACTIONS + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((r"\p{N}", _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
}
"""llama.cpp's byte-level pre-tokenizers, by the patterns that split a text and by BPE's `ignore_merges`."""
_PROBE = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]


@dataclass(frozen=True)
class GgufVocabulary:
    """What llama.cpp needs to give a prompt the ids that it had in training."""

    tokens: list[str]
    types: list[TokenType]
    merges: list[list[str]]
    pre_tokenizer: str | None
    """None for a SentencePiece-style vocabulary."""
    adds_space: bool
    """Whether a space goes before each text, also after a special token."""
    lead: str
    """What the template has to begin with: the space that only the start of a prompt gets."""
    bos: str
    """The token that the runtime puts first, and that a template may then leave out."""


def read_vocabulary(template: ChatTemplate, size: int) -> GgufVocabulary:
    """Describe the tokenizer of a model with `size` embeddings, or refuse it if llama.cpp has no equal."""
    tokenizer = template.vocabulary.tokenizer
    if not (backend := getattr(tokenizer, "backend_tokenizer", None)):
        raise _refusal(f"it is a {type(tokenizer).__name__}, which has no tokenizer.json")
    definition, prompt = json.loads(backend.to_str()), template.render(_PROBE)
    model, added = definition["model"], definition["added_tokens"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _refusal(f"its model is {model['type']}, and not plain BPE")
    for token in added:
        if token["content"] in prompt and (token["lstrip"] or token["rstrip"] or token["single_word"]):
            raise _refusal(f"whether and how {token['content']} matches depends on the text around it")
    steps = [*_steps(definition["normalizer"]), *_steps(definition["pre_tokenizer"])]
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    pre_tokenizer = _pre_tokenizer(steps, model) if is_byte_level else None
    sections = any_of(token["content"] for token in added).split(prompt)
    adds_space, lead = (False, "") if is_byte_level else _leading_spaces(steps, model, sections)
    bos = (
        tokenizer.bos_token if template.vocabulary.bos_ids and prompt.startswith(tokenizer.bos_token) else ""
    )
    tokens, types = _tokens(definition, size, is_byte_level)
    return GgufVocabulary(tokens, types, model["merges"], pre_tokenizer, adds_space, lead, bos)


def write_vocabulary(writer: GGUFWriter, vocabulary: GgufVocabulary, template: ChatTemplate) -> None:
    """Add the tokenizer, and the tokens at which the run stopped."""
    writer.add_tokenizer_model("gpt2" if vocabulary.pre_tokenizer else "llama")
    writer.add_tokenizer_pre(vocabulary.pre_tokenizer or "default")
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.types)
    writer.add_token_merges([" ".join(pair) for pair in vocabulary.merges])  # Ollama's Gemma 4 needs them too
    if not vocabulary.pre_tokenizer:  # SentencePiece makes the token with the highest score first
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(vocabulary.merges)))}
        writer.add_token_scores(
            [-float(ranks.get(token, len(vocabulary.merges))) for token in vocabulary.tokens]
        )
    writer.add_add_space_prefix(vocabulary.adds_space)
    writer.add_add_bos_token(bool(vocabulary.bos))
    writer.add_add_eos_token(False)
    tokenizer = template.vocabulary.tokenizer
    eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    stop_ids = list(dict.fromkeys([*eos, *template.turn_ends, *sorted(template.stop_ids)]))
    # llama.cpp reads three keys for these, and Ollama a list.
    for add, id in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stop_ids, strict=False
    ):
        add(id)
    writer.add_array("tokenizer.ggml.eos_token_ids", stop_ids)
    if extra := [vocabulary.tokens[id] for id in stop_ids[3:]]:
        log.warning(
            "llama.cpp takes three stop tokens from a file, so it may not stop at %s.", " ".join(extra)
        )
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)


def _refusal(reason: str) -> InputError:
    fix = "Export it with --merge in place of --format gguf."
    return InputError(f"GGUF export knows no equal of this model's tokenizer in llama.cpp: {reason}. {fix}")


def _steps(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Flatten a normalizer or a pre-tokenizer."""
    if component and component["type"] == "Sequence":
        for inner in component.get("normalizers") or component.get("pretokenizers") or ():
            yield from _steps(inner)
    elif component:
        yield component


def _pre_tokenizer(steps: list[dict[str, Any]], model: dict[str, Any]) -> str:
    patterns = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}:
                patterns.append(_GPT2)
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
                patterns.append(pattern)
            case {"type": "ByteLevel", "add_prefix_space": False} | {"type": "NFC"}:
                pass  # llama.cpp does not normalize, but nearly all text is in NFC already
            case _:
                raise _refusal(f"it has the step {json.dumps(step):.300}")
    if not (name := PRE_TOKENIZERS.get((tuple(patterns), model["ignore_merges"]))):
        raise _refusal(
            f"it splits text by {' and '.join(patterns):.500}, with ignore_merges={model['ignore_merges']}"
        )
    if name == "tekken":
        log.warning(
            "llama.cpp splits words with combining marks or non-ASCII capitals unlike this tokenizer."
        )
    return name


def _leading_spaces(
    steps: list[dict[str, Any]], model: dict[str, Any], sections: list[str]
) -> tuple[bool, str]:
    """Work out `adds_space` and `lead` from the `sections` between a prompt's added tokens.

    transformers has three rules for the space before a text. llama.cpp adds one everywhere or nowhere.
    """
    rule = None
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                rule = "prepend"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                rule = rule or "never"
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                rule = step["prepend_scheme"]
            case {"type": "Split", "pattern": {"String": " "}} if rule:
                pass  # no space is left to split at
            case _:
                raise _refusal(f"it has the step {json.dumps(step):.300}")
    if rule is None or not model["byte_fallback"] or model["ignore_merges"]:
        raise _refusal("it is neither byte-level BPE nor SentencePiece's BPE with byte fallback")
    texts = list(filter(None, sections))
    if rule == "prepend" or (rule == "always" and not any(text.startswith(" ") for text in texts)):
        return True, ""
    if rule == "always" and not all(text.startswith(" ") for text in filter(None, sections[1:])):
        raise _refusal("it puts a space after only some of the template's special tokens")
    return False, " " if rule != "never" and sections[0][:1] not in ("", " ") else ""


def _tokens(definition: dict[str, Any], size: int, is_byte_level: bool) -> tuple[list[str], list[TokenType]]:
    """List the text and type of each embedding's token."""
    found = {
        id: (text, TokenType.BYTE if not is_byte_level and _BYTE.fullmatch(text) else TokenType.NORMAL)
        for text, id in definition["model"]["vocab"].items()
    }
    for token in definition["added_tokens"]:
        text, kind = token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        if not (is_byte_level or token["special"]) and _SPACE in text:
            # llama.cpp matches and prints an added token as it is spelled, and here that stands for spaces.
            matches_spaces = token["normalized"] and definition["normalizer"]
            text, kind = (text.replace(_SPACE, " "), kind) if matches_spaces else (text, TokenType.NORMAL)
        found[token["id"]] = text, kind
    pairs = [found.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(size)]
    return [text for text, _ in pairs], [kind for _, kind in pairs]
