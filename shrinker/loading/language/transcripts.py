"""Training records in JSON or JSON Lines, such as chats, as the text that a model reads."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shrinker.core import CourseError
from shrinker.core.errors import cause_of, raise_if_out_of_resources

SUFFIXES = (".jsonl", ".ndjson", ".json")
_CHAT_KEYS = ("messages", "conversations", "conversation", "chosen")
_QUESTION_KEYS = ("prompt", "instruction", "question", "context", "input")
_ANSWER_KEYS = ("completion", "response", "output", "answer", "chosen")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_OPENS_AS_A_CHAT = re.compile(r'[\s\[{]+.{0,200}?"(messages|conversations?|role|from)"\s*:', re.DOTALL)
_NOT_SPACE = re.compile(r"\S")

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Any = None
    needs_template: bool = True
    """False for a prompt and its completion, which a model without a chat template reads one after the other."""


def holds_records(text: str, path: Path) -> bool:
    """Tell whether a file begins with a chat or another known record, whatever its suffix is."""
    is_json = path.suffix.lower() in SUFFIXES
    try:
        first = next(_records(text), None)
    except (ValueError, RecursionError):
        return is_json and bool(_OPENS_AS_A_CHAT.match(text))  # a damaged file must be reported, not skipped
    return isinstance(_understood(first), Chat) or (is_json and isinstance(first, dict) and bool(_understood(first)))


def records_as_text(text: str, path: Path, tokenizer: Any) -> str:
    """Return all records as one text. Chats go through the tokenizer's chat template, unless it is None."""
    try:
        records = list(_records(text))
    except (ValueError, RecursionError) as error:
        place = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise CourseError(
            f"{path} is not valid JSON{place}.\nFix or delete that record. The file may have been cut short."
        ) from error
    texts = []
    for number, record in enumerate(records, 1):
        understood, where = _understood(record), f"Record {number} of {path}"
        if understood is None:
            fields = f" (its fields: {', '.join(list(record)[:6])})" if isinstance(record, dict) else ""
            raise CourseError(
                f"{where} is neither a chat nor a text{fields}.\n"
                'Give each record "messages", "conversations", "prompt" and "completion", or "text". '
                "To use the file as it is, rename it to .txt."
            )
        texts.append(_rendered(understood, tokenizer, where) if isinstance(understood, Chat) else f"{understood}\n\n")
    # JSON can hold half of an emoji, on which tokenizers fail.
    return "".join(texts).encode(errors="ignore").decode()


def _records(text: str) -> Iterator[Any]:
    """Yield the records of JSON Lines, of a JSON array, or of an object that wraps such an array."""
    decoder, position = json.JSONDecoder(strict=False), 0
    loose: list[Message] = []  # a log with one message on each line is one chat
    while start := _NOT_SPACE.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        if _message(value):
            loose.append(value)
        elif _understood(value) is not None:
            yield value
        elif isinstance(value, dict):
            arrays = (item for item in value.values() if isinstance(item, list) and item)
            yield from next((array for array in arrays if isinstance(array[0], dict)), [value])
        else:
            yield from value if isinstance(value, list) else [value]
    if loose:
        yield loose


def _understood(record: Any) -> Chat | str | None:
    """Return a record as a chat or as plain text, or None if its form is unknown."""
    if isinstance(record, str):
        return record
    if not isinstance(record, dict):
        return Chat(messages) if (messages := _messages(record)) else None
    system = record.get("system") or record.get("system_prompt")
    opening = [{"role": "system", "content": system}] if isinstance(system, str) else []
    tools = _decoded(record.get("tools")) or None

    answer = next((record[key] for key in _ANSWER_KEYS if record.get(key) is not None), None)
    if (before := _messages(record.get("prompt"))) and answer is not None:
        return Chat([*opening, *before, *(_messages(answer) or [{"role": "assistant", "content": str(answer)}])], tools)
    for key in _CHAT_KEYS:
        if messages := _messages(_decoded(record.get(key))):
            return Chat(messages if messages[0]["role"] == "system" else [*opening, *messages], tools)
    questions = [record[key] for key in _QUESTION_KEYS if isinstance(record.get(key), str) and record[key]]
    if questions and isinstance(answer, str | int | float):
        pair = [{"role": "user", "content": "\n\n".join(questions)}, {"role": "assistant", "content": str(answer)}]
        return Chat([*opening, *pair], tools, needs_template=False)
    return next((record[key] for key in ("text", "content") if isinstance(record.get(key), str)), None)


def _decoded(value: Any) -> Any:
    """Parse a list that was stored as a string, as exports from tables do."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return None


def _messages(turns: Any) -> list[Message] | None:
    messages = [_message(turn) for turn in turns] if isinstance(turns, list) else []
    return messages if messages and all(messages) else None


def _message(turn: Any) -> Message:
    """Return a turn in transformers' form, from that form or ShareGPT's. It is empty if `turn` is no message."""
    if not isinstance(turn, dict) or not isinstance(role := turn.get("role") or turn.get("from"), str):
        return {}
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):  # parts, of which some may be images
        content = "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    if content is None and not turn.get("tool_calls"):
        return {}
    # Exports from tables give every message every field, and templates only ask whether a field is there.
    others = {key: value for key, value in turn.items() if value is not None and key not in ("from", "value")}
    return others | {"role": _ROLES.get(role.lower(), role.lower()), "content": "" if content is None else str(content)}


def _rendered(chat: Chat, tokenizer: Any, where: str) -> str:
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if tokenizer is None or not (has_template or chat.needs_template):
        contents = [message["content"] for message in chat.messages]
        is_spaced = contents[-1][:1].isspace() or "".join(contents[:-1])[-1:].isspace()
        return ("" if is_spaced else "\n").join(contents) + "\n\n"
    if not has_template:
        raise CourseError(
            f"{where} is a chat, and this model's tokenizer has no chat template.\n"
            "Name the instruction-tuned model, add the chat_template.jinja that it learned, or give plain text."
        )
    try:
        text: str = tokenizer.apply_chat_template(chat.messages, tools=chat.tools, tokenize=False)
    except Exception as error:  # a template is the model's own program, and may raise anything
        raise_if_out_of_resources(error)
        raise CourseError(
            f"{where} does not fit the model's chat template ({cause_of(error)}).\nFix or delete that record."
        ) from error
    return text if text.endswith(("\n", tokenizer.eos_token or "\n")) else f"{text}\n"
