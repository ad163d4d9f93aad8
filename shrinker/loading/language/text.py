"""Text for language models: cutting it into windows, and into splits that never overlap."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from shrinker.core import CourseError
from shrinker.loading.language.reading import read_text

FEWEST_WINDOWS = 10
_PIECE_LENGTH = 2**16  # characters. Tokenizing takes about 200 times a text's size in memory
_LONGEST_WORD = 2**16
_LAST_LETTER_OF_WORD = re.compile(r"[^\W_](?= )")
_LAST_LETTER_OF_LINE = re.compile(r"[^\W_](?=[\n。])")


@dataclass(frozen=True, eq=False)
class TextSplit:
    """Windows of text. `tokens` is int64, N x length, and `labels` holds the token that follows each one."""

    tokens: Tensor = field(repr=False)
    labels: Tensor = field(repr=False)
    layout: ClassVar = torch.contiguous_format
    gradient_batch: ClassVar = 2  # windows in one backward pass, since their logits are large

    def __len__(self) -> int:
        return len(self.labels)

    def head(self, count: int | None) -> "TextSplit":
        """Return the first `count` windows, or all for None."""
        if count is not None and count < 1:
            raise CourseError(f"Cannot take {count} windows.\nAsk for at least one.")
        return TextSplit(self.tokens[:count], self.labels[:count])

    def batches(self, batch_size: int = 2) -> Iterator[tuple[Tensor, Tensor]]:
        """Return the tokens and the labels in batches, in order."""
        return zip(self.tokens.split(batch_size), self.labels.split(batch_size), strict=True)

    def training_batch(self, chosen: Tensor, recipe: object) -> tuple[Tensor, Tensor]:
        """Return the tokens and the labels of the chosen windows. Text is not augmented."""
        return self.tokens[chosen], self.labels[chosen]

    def losses(self, logits: Iterable[Tensor]) -> Tensor:
        """Return each window's mean cross-entropy, from batches of logits. They are large, so none is kept."""
        losses = []
        for window_logits, labels in zip(chain.from_iterable(logits), self.labels, strict=True):
            losses.append(F.cross_entropy(window_logits, labels.to(window_logits.device)))
        return torch.stack(losses).cpu()

    def score(self, logits: Iterable[Tensor]) -> float:
        """Return 100 / perplexity: the typical probability, in percent, that the right token gets."""
        return 100 / self.losses(logits).double().mean().exp().item()


@dataclass(frozen=True, eq=False)
class TextData:
    """A text in four splits: learn on `train`, calibrate on `calibration`, choose on `validation`, report on `test`."""

    name: str
    train: TextSplit
    calibration: TextSplit
    validation: TextSplit
    test: TextSplit
    classes: ClassVar[tuple[str, ...]] = ()

    def subset(self, **windows: int | None) -> "TextData":
        """Return the first so many windows of the named splits, as in `subset(test=8)`."""
        return replace(self, **{name: getattr(self, name).head(count) for name, count in windows.items()})

    def __repr__(self) -> str:
        splits = {"training": self.train, "calibration": self.calibration, "validation": self.validation}
        counts = ", ".join(f"{split.tokens.numel():,} {name}" for name, split in splits.items())
        return f"{self.name}: {counts} and {self.test.tokens.numel():,} test tokens"


def load_text(
    tokenizer: Any, source: str | Path | None = None, *, test: str | Path | None = None, window: int = 256
) -> TextData:
    """Load a text file, a folder of them, or by default Python's language reference, in windows of so many tokens.

    The first 70% are for training, then a tenth each for calibration, validation and test. A `test` file replaces
    that last tenth. Chats in JSON or JSON Lines are written out with the tokenizer's chat template.
    """
    if not isinstance(window, Integral) or window < 2:
        raise CourseError(f"A window cannot have {window!r} tokens.\nGive a whole number from 2 up, such as 256.")
    name, text = named_text(tokenizer, source)
    data = split_text(tokenizer, name, text, window)
    if test is None:
        return data
    test_text = read_text(test, tokenizer)
    if source is not None and test_text == text:
        raise CourseError(f"{test} is the text that is trained on.\nName another test file, or leave `test` out.")
    return replace(data, test=_windows(tokenizer, test_text, window, Path(test).name, fewest=1))


def named_text(tokenizer: Any, source: str | Path | None) -> tuple[str, str]:
    """Return the name and the text of a file or a folder, or those of the default text."""
    if source is None:
        return "Python's reference", python_reference()
    return Path(source).name, read_text(source, tokenizer)


def split_text(tokenizer: Any, name: str, text: str, window: int) -> TextData:
    """Cut a text into windows, and those into the four splits."""
    whole = _windows(tokenizer, text, window, name)
    tenth = len(whole) // 10
    sizes = [len(whole) - 3 * tenth, tenth, tenth, tenth]
    splits = map(TextSplit, whole.tokens.split(sizes), whole.labels.split(sizes))
    return TextData(name, *splits)


def excerpts(text: str, count: int, length: int) -> list[str]:
    """Return `count` passages of about `length` characters that are spread evenly, or a shorter text whole."""
    if len(text) <= count * length:
        return [text]
    passages = []
    for index in range(count):
        start = index * len(text) // count
        passage = text[start : start + length]
        whole_words = re.search(r"(?<=\s)\S.*\S(?=\s)", passage, re.DOTALL)
        if whole_words and len(whole_words[0]) > length / 2:  # not in a script with few spaces
            passage = whole_words[0]
        passages.append(passage)
    return passages


def python_reference() -> str:
    """Return the default text: the language reference that comes with Python, with each paragraph once."""
    from pydoc_data.topics import topics

    # Its long topics repeat the short ones, which would leak training text into the test.
    paragraphs = {}
    for topic in topics.values():
        for paragraph in topic.split("\n\n"):
            words = " ".join(paragraph.split())
            paragraphs[words] = paragraph.strip("\n")
    return "\n\n".join(paragraphs.values())


def tokenize_in_pieces(tokenizer: Any, text: str, piece_length: int = _PIECE_LENGTH) -> Tensor:
    """Tokenize a text piece by piece, with the same result as in one call.

    No token reaches from a word into the space after it, so each piece ends there. The next piece begins with that
    word's last letter, whose tokens are then dropped, because some tokenizers put a space before a text.
    """

    def encode(piece: str) -> list[int]:
        return list(tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"])

    pieces = []
    start = 0
    overlap = ""
    while start < len(text):
        earliest_end = start + piece_length
        last_letter = _LAST_LETTER_OF_WORD.search(text, earliest_end, earliest_end + _LONGEST_WORD)
        last_letter = last_letter or _LAST_LETTER_OF_LINE.search(text, earliest_end)  # some scripts have no spaces
        end = last_letter.end() if last_letter else len(text)
        tokens = encode(overlap + text[start:end])[len(encode(overlap)) :]
        pieces.append(torch.tensor(tokens, dtype=torch.int64))
        start = end
        overlap = text[end - 1]
    return torch.cat(pieces)


def _windows(tokenizer: Any, text: str, window: int, name: str, fewest: int = FEWEST_WINDOWS) -> TextSplit:
    """Cut a text into windows that have no token in common. Each takes one token more, as its last label."""
    tokens = tokenize_in_pieces(tokenizer, text)
    count = len(tokens) // (window + 1)
    if count < fewest:
        raise CourseError(
            f"{name} has {len(tokens):,} tokens, and at least {fewest * (window + 1):,} are needed.\nUse a longer text."
        )
    rows = tokens[: count * (window + 1)].view(count, window + 1)
    return TextSplit(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
