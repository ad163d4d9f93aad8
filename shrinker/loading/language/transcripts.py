"""Turning training records in JSON or JSON Lines, such as chats, into the text that a model reads."""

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
_MOST_FIELDS_SHOWN = 6

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """A conversation, with its messages in transformers' form."""

    messages: list[Message]
    tools: Any = None
    needs_template: bool = True
    """False for a prompt and its completion, which a model without a chat template reads one after the other."""


def holds_records(text: str, path: Path) -> bool:
    """Return whether a file begins with a chat or another known record, whatever its suffix is."""
    is_json = path.suffix.lower() in SUFFIXES
    try:
        first = next(_records(text), None)
    except (ValueError, RecursionError):
        return is_json and bool(_OPENS_AS_A_CHAT.match(text))  # a damaged file must be reported, not skipped
    parsed = _parse_record(first)
    if isinstance(parsed, Chat):
        return True
    return is_json and isinstance(first, dict) and bool(parsed)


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
        parsed = _parse_record(record)
        where = f"Record {number} of {path}"
        if parsed is None:
            fields = ""
            if isinstance(record, dict):
                fields = f" (its fields: {', '.join(list(record)[:_MOST_FIELDS_SHOWN])})"
            raise CourseError(
                f"{where} is neither a chat nor a text{fields}.\n"
                'Give each record "messages", "conversations", "prompt" and "completion", or "text". '
                "To use the file as it is, rename it to .txt."
            )
        texts.append(_render(parsed, tokenizer, where) if isinstance(parsed, Chat) else f"{parsed}\n\n")
    # JSON can hold half of an emoji, on which tokenizers fail.
    return "".join(texts).encode(errors="ignore").decode()


def _records(text: str) -> Iterator[Any]:
    """Yield the records of JSON Lines, of a JSON array, or of an object that wraps such an array."""
    decoder = json.JSONDecoder(strict=False)
    position = 0
    single_messages: list[Message] = []  # a log with one message on each line is one chat
    while start := _NOT_SPACE.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        if _message(value):
            single_messages.append(value)
        elif _parse_record(value) is not None:
            yield value
        else:
            yield from _unwrap(value)
    if single_messages:
        yield single_messages


def _unwrap(value: Any) -> list[Any]:
    """Return the records in an array, or in an object's first array of objects. Any other value is one record."""
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        for field in value.values():
            if isinstance(field, list) and field and isinstance(field[0], dict):
                return field
    return [value]


def _parse_record(record: Any) -> Chat | str | None:
    """Return a record as a chat or as plain text, or None if its form is unknown."""
    if isinstance(record, str):
        return record
    if not isinstance(record, dict):
        messages = _messages(record)
        return Chat(messages) if messages else None
    if chat := _parse_chat(record):
        return chat
    return next((record[key] for key in ("text", "content") if isinstance(record.get(key), str)), None)


def _parse_chat(record: dict[str, Any]) -> Chat | None:
    """Return the chat in a record: prompt messages and an answer, a list of messages, or a question and answer."""
    system_prompt = record.get("system") or record.get("system_prompt")
    system = [{"role": "system", "content": system_prompt}] if isinstance(system_prompt, str) else []
    tools = _decoded(record.get("tools")) or None
    answer = next((record[key] for key in _ANSWER_KEYS if record.get(key) is not None), None)

    prompt = _messages(record.get("prompt"))
    if prompt and answer is not None:
        reply = _messages(answer) or [{"role": "assistant", "content": str(answer)}]
        return Chat([*system, *prompt, *reply], tools)

    for key in _CHAT_KEYS:
        if messages := _messages(_decoded(record.get(key))):
            has_system = messages[0]["role"] == "system"
            return Chat(messages if has_system else [*system, *messages], tools)

    questions = [record[key] for key in _QUESTION_KEYS if isinstance(record.get(key), str) and record[key]]
    if questions and isinstance(answer, str | int | float):
        pair = [{"role": "user", "content": "\n\n".join(questions)}, {"role": "assistant", "content": str(answer)}]
        return Chat([*system, *pair], tools, needs_template=False)
    return None


def _decoded(value: Any) -> Any:
    """Parse a list that was stored as a string, as exports from tables do."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return None


def _messages(turns: Any) -> list[Message] | None:
    """Return a list of turns in transformers' form, or None if `turns` is anything else."""
    messages = [_message(turn) for turn in turns] if isinstance(turns, list) else []
    return messages if messages and all(messages) else None


def _message(turn: Any) -> Message:
    """Return a turn in transformers' form, from that form or ShareGPT's. It is empty if `turn` is no message."""
    if not isinstance(turn, dict):
        return {}
    role = turn.get("role") or turn.get("from")
    if not isinstance(role, str):
        return {}
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):  # parts, of which some may be images
        content = "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    if content is None and not turn.get("tool_calls"):
        return {}
    # Exports from tables give every message every field, and templates only ask whether a field is there.
    others = {key: value for key, value in turn.items() if value is not None and key not in ("from", "value")}
    return others | {"role": _ROLES.get(role.lower(), role.lower()), "content": "" if content is None else str(content)}


def _render(chat: Chat, tokenizer: Any, where: str) -> str:
    """Return a chat as the model reads it. `where` names the record in a message."""
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if tokenizer is None or not (has_template or chat.needs_template):
        contents = [message["content"] for message in chat.messages]
        prompt = "".join(contents[:-1])
        completion = contents[-1]
        separator = "" if prompt[-1:].isspace() or completion[:1].isspace() else "\n"
        return separator.join(contents) + "\n\n"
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
