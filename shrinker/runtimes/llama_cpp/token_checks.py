"""Whether llama.cpp reads a text, writes a chat and stops as transformers does.

A GGUF file holds a tokenizer's vocabulary, and few of its rules. So the real llama.cpp is asked. The vocabulary is put
into a file with one empty block, which needs none of the model's weights and opens at once.
"""

import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from shrinker.core import CourseError
from shrinker.core.errors import OutOfResources, cause_of, raise_if_out_of_resources, resource_failures_explained
from shrinker.layers.grids import GROUP
from shrinker.loading.language.model import import_transformers
from shrinker.loading.language.parts import Llama
from shrinker.runtimes.llama_cpp.file import write_in_16_bits
from shrinker.runtimes.llama_cpp.session import GgufModel
from shrinker.runtimes.llama_cpp.vocabulary import Vocabulary

_PROBES = {
    "plain words": "the value of a class",
    "upper case": "The Value of HTTP, and I'M sure",
    "accents": "naïve café, ÉCOLE, señor, Straße",
    "other scripts": "a 東京 Привет مرحبا 🙂",
    "ligatures and wide letters": "a \ufb01ne \uff21\uff12 ½ x\u00a0y …",
    "spaces": "two  spaces   three\ttab ",
    "a space at the start": " the value",
    "newlines": "one\ntwo\n\n\nthree\r\n    four \n",
    "digits": "in 1234567 or 3.14, x1  12 1234",
    "punctuation": 'don\'t (a+b)==c... "d" “e” -- f_g.h[0]:\n',
}
_QUESTION, _ANSWER = {"role": "user", "content": "Is it a café?"}, {"role": "assistant", "content": "Yes, it is."}
_CHATS = ([_QUESTION], [_QUESTION, _ANSWER, _QUESTION], [{"role": "system", "content": "Be brief."}, _QUESTION])
# llama.cpp gives templates its own defaults for these, which a request can change.
_VARIABLES = {"date_string": "26 Jul 2024", "enable_thinking": True}
# The two libraries know different versions of Unicode, so a rare character may be split in another place.
_MOST_DIFFERENT = 0.001
_FIX_TOKENIZER = "If the model does not need that rule, remove it from the tokenizer. If it does, GGUF cannot hold it."
_FIX_TEMPLATE = "Rewrite that part of the chat template (chat_template.jinja) in simpler Jinja."


def check_vocabulary(vocabulary: Vocabulary, passages: Sequence[str] = ()) -> list[str]:
    """Refuse if llama.cpp gives other tokens, on probes and on `passages` of the user's text.

    Returns notes on the small differences that every GGUF file of such a model has.
    """
    with resource_failures_explained(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with _stand_in(Path(folder, "tokens.gguf"), replace(vocabulary, templates={})) as file:
            notes = _check_tokens(file, vocabulary, passages)
            _check_stops(file, vocabulary)
        if vocabulary.templates:
            with _stand_in(Path(folder, "chat.gguf"), vocabulary) as file:
                notes += _check_chats(file, vocabulary)
    return notes


def _stand_in(path: Path, vocabulary: Vocabulary) -> GgufModel:
    sizes = {"hidden_size": GROUP, "intermediate_size": GROUP, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = import_transformers().LlamaConfig(
        vocab_size=vocabulary.size, tie_word_embeddings=True, bos_token_id=None, eos_token_id=None, **sizes
    )
    model: Llama = Llama(config, lambda name: torch.zeros(model.shapes[name]))
    write_in_16_bits(path, model, vocabulary)
    return GgufModel(path, threads=1)


def _check_tokens(file: GgufModel, vocabulary: Vocabulary, passages: Sequence[str]) -> list[str]:
    probes, notes = dict(_PROBES), []
    if not vocabulary.is_tiny:  # ByT5's rules for special tokens mean nothing to an untrained model
        added = vocabulary.added.values()
        probes["the text around special tokens"] = "".join(f"a {token} b\n{token}\nc{token}d " for token in added)
    for subject, text in probes.items():
        expected, found = _both_tokens(file, vocabulary, text)
        if expected != found:
            raise _other_tokens(vocabulary, subject, expected, found)
    expected, found = vocabulary.tokenizer("a")["input_ids"], file.prompt_tokens("a")
    if expected != found and not vocabulary.is_tiny:
        raise _other_tokens(vocabulary, "the start and the end of a text", expected, found)

    pairs = [_both_tokens(file, vocabulary, passage) for passage in passages]
    total = sum(len(expected) for expected, _ in pairs)
    different = sum((Counter(expected) - Counter(found)).total() or expected != found for expected, found in pairs)
    if different > _MOST_DIFFERENT * total:
        raise _other_tokens(vocabulary, "your text", *next(pair for pair in pairs if pair[0] != pair[1]))
    if different:
        notes.append(f"llama.cpp splits {different} of the {total:,} tokens that were compared in another way.")
    if vocabulary.adds_space and any(file.tokenize(text) != _encode(vocabulary, text) for text in probes.values()):
        notes.append(
            "llama.cpp puts a space at the start of a text and after each special token, as SentencePiece does. "
            "transformers leaves some of those spaces out."
        )
    if _composes_accents(vocabulary):
        notes.append("This tokenizer normalizes Unicode to NFC, and llama.cpp does not. Give the file text in NFC.")
    return notes


def _encode(vocabulary: Vocabulary, text: str) -> list[int]:
    return list(vocabulary.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _composes_accents(vocabulary: Vocabulary) -> bool:
    return _encode(vocabulary, "e\u0301") == _encode(vocabulary, "é")


def _both_tokens(file: GgufModel, vocabulary: Vocabulary, text: str) -> tuple[list[int], list[int]]:
    """Return the tokens of transformers and of llama.cpp, without two differences that no GGUF file can avoid.

    Refusing those would refuse all of Qwen2, which normalizes to NFC, and of Llama 2 and Mistral, which add spaces.
    """
    if _composes_accents(vocabulary):
        text = unicodedata.normalize("NFC", text)
    expected, found = _encode(vocabulary, text), file.tokenize(text)
    if expected != found and vocabulary.adds_space:
        added = sorted(vocabulary.added.values(), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, added))})", text) if added else [text]
        parts[::2] = [f" {part}" if part else "" for part in parts[::2]]  # the others are the special tokens
        expected = _encode(vocabulary, "".join(parts))
    return expected, found


def _other_tokens(vocabulary: Vocabulary, subject: str, expected: list[int], found: list[int]) -> CourseError:
    start = max(0, _first_difference(expected, found) - 2)
    ours, theirs = (vocabulary.tokenizer.convert_ids_to_tokens(ids[start : start + 5]) for ids in (expected, found))
    return CourseError(
        f"This tokenizer has a rule for {subject} that llama.cpp lacks: it gives {ours}, and llama.cpp {theirs}.\n"
        f"{_FIX_TOKENIZER}"
    )


def _first_difference(first: Sequence[object], second: Sequence[object]) -> int:
    shared = min(len(first), len(second))
    return next((index for index in range(shared) if first[index] != second[index]), shared)


def _check_stops(file: GgufModel, vocabulary: Vocabulary) -> None:
    found = file.stop_tokens()
    if missed := [number for number in vocabulary.stops if number not in found]:
        raise CourseError(
            f"The model has {len(vocabulary.stops)} stop tokens, and llama.cpp would not stop at "
            f"{vocabulary.pieces.get(missed[0], missed[0])!r}.\n"
            "Keep at most six in eos_token_id, in generation_config.json and config.json."
        )
    # llama.cpp also stops at markers that it knows by name, such as <|endoftext|>. Those are no part of an answer.
    others = [vocabulary.pieces.get(number, "<>") for number in sorted(found - set(vocabulary.stops))]
    if words := [piece for piece in others if not re.fullmatch(r"\W?[<\[].*[>\]]", piece)]:
        raise CourseError(
            f"The model names no stop token, so llama.cpp would stop at {words[0]!r}.\nSet the tokenizer's eos_token."
        )


def _check_chats(file: GgufModel, vocabulary: Vocabulary) -> list[str]:
    tokenizer, notes = vocabulary.tokenizer, []
    opening = "" if vocabulary.opening is None else tokenizer.bos_token
    for messages in _CHATS:
        try:
            expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **_VARIABLES)
        except Exception as error:  # a template is the model's own program, and may raise anything
            raise_if_out_of_resources(error)
            if messages is not _CHATS[0]:  # many refuse a system message
                continue
            raise CourseError(
                f"The model's chat template fails in transformers ({cause_of(error)}).\nFix its chat_template.jinja."
            ) from error
        if messages[0]["role"] == "system" and messages[0]["content"] not in expected:
            continue  # the template drops it, and llama.cpp then joins it to the user's message
        try:
            found = opening + file.chat_prompt(messages, _VARIABLES)  # llama.cpp adds the opening as a token
        except OutOfResources:
            raise
        except CourseError as error:
            raise CourseError(f"llama.cpp cannot run the model's chat template.\n{_FIX_TEMPLATE}") from error
        if not expected.startswith(opening):
            expected = opening + expected
            notes = [f"llama.cpp begins a chat with {opening}, as it does every text. The chat template has none."]
        if expected != found:
            start = max(0, _first_difference(expected, found) - 20)
            raise CourseError(
                f"The model's chat template gives {expected[start : start + 60]!r} in transformers, "
                f"and {found[start : start + 60]!r} in llama.cpp.\n{_FIX_TEMPLATE}"
            )
    if vocabulary.appends_eos:
        notes.append(f"The tokenizer ends each text with {tokenizer.eos_token}. The file does not, as chats would end.")
    return notes
