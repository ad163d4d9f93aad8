import copy
import json

import pytest

from course_utils import CourseError
from course_utils.language import load_text
from shrinker.loading.language.reading import read_text
from tests import tiny_llamas

TURNS = [{"role": "user", "content": "Un café?"}, {"role": "assistant", "content": "Oui.\u2028Voilà"}]
QUESTION, ANSWER = (turn["content"] for turn in TURNS)
RENDERED = f"<s>user: {QUESTION}</s><s>assistant: {ANSWER}</s>"
LINE = json.dumps({"messages": TURNS}, ensure_ascii=False)
RECORDS = {
    "messages": {"id": 7, "messages": TURNS},
    "ShareGPT": {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]},
    "prompt and completion": {"prompt": QUESTION, "completion": ANSWER},
    "prompt and completion as messages": {"prompt": TURNS[:1], "completion": TURNS[1:]},
    "Alpaca": {"instruction": QUESTION, "input": "", "output": ANSWER},
    "preferences": {"prompt": QUESTION, "chosen": TURNS, "rejected": TURNS[:1]},
    "parts": {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS]},
    "a bare list": TURNS,
}


def with_template(template):
    tokenizer = copy.deepcopy(tiny_llamas.tokenizer())
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("form", RECORDS)
def test_each_form_of_chat_goes_through_the_template(form, tmp_path):
    (tmp_path / "a.jsonl").write_text(2 * f"{json.dumps(RECORDS[form])}\n", encoding="utf-8")
    assert read_text(tmp_path / "a.jsonl", tiny_llamas.tokenizer()) == 2 * RENDERED


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.JSONL", f"\r\n{LINE}\r\n \r\n{LINE}", "utf-8-sig"),
        ("a.jsonl", f"{LINE}\n{LINE}\n", "utf-16"),
        ("a.jsonl.txt", f"{LINE}\n{LINE}\n", "utf-8"),
        ("a.json", json.dumps(2 * [{"messages": TURNS}], indent=2), "utf-8"),
        ("a.json", json.dumps({"version": 1, "data": 2 * [{"messages": TURNS}]}), "utf-8"),
        ("a.ndjson", "\n".join(map(json.dumps, 2 * TURNS)), "utf-8"),
    ],
    ids=["Windows", "PowerShell", "renamed", "array", "wrapped", "a message a line"],
)
def test_chats_are_read_as_people_save_them_and_from_a_folder(name, content, encoding, tmp_path):
    (tmp_path / name).write_bytes(content.encode(encoding))
    (tmp_path / "dataset_info.json").write_text('{"splits": [{"name": "train"}]}')
    (tmp_path / "labels.json").write_bytes('["café", "thé"]'.encode("cp1252"))
    for source in (tmp_path / name, tmp_path):
        assert read_text(source, tiny_llamas.tokenizer()) == 2 * RENDERED


def test_windows_hold_the_templates_special_tokens_and_no_json(tmp_path):
    (tmp_path / "a.jsonl").write_text(20 * f"{LINE}\n", encoding="utf-8")
    tokenizer = tiny_llamas.tokenizer()
    tokens = load_text(tokenizer, tmp_path / "a.jsonl", window=48).train.tokens[0]
    assert tokens[0] == tokenizer.bos_token_id and tokenizer.decode(tokens).startswith(RENDERED)


def test_texts_and_completions_need_no_template(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "One \\ud83d"}\n{"prompt": "Two", "completion": " three"}')
    assert read_text(tmp_path / "a.jsonl", with_template(None)) == "One \n\nTwo three\n\n"


@pytest.mark.parametrize(
    ("content", "template", "message"),
    [
        (f"{LINE}\n{LINE[:30]}", tiny_llamas.TEMPLATE, "not valid JSON at line 2"),
        (f"[{LINE},\n{LINE[:30]}", tiny_llamas.TEMPLATE, "not valid JSON at line 2"),
        (f'{LINE}\n{{"q": 1, "a": 2}}', tiny_llamas.TEMPLATE, r"Record 2 .* neither a chat nor a text .*q, a"),
        (LINE, None, "has no chat template"),
        (LINE, "{{ raise_exception('Roles must alternate') }}", "Record 1 .*Roles must alternate"),
    ],
    ids=["cut short", "array cut short", "unknown fields", "no template", "refused by the template"],
)
def test_records_that_cannot_be_used_are_named_also_in_a_folder(content, template, message, tmp_path):
    (tmp_path / "a.jsonl").write_text(content, encoding="utf-8")
    for source in (tmp_path / "a.jsonl", tmp_path):
        with pytest.raises(CourseError, match=message):
            read_text(source, with_template(template))
