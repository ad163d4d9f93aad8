"""A tokenizer, in the terms of llama.cpp's two kinds: byte-level BPE and SentencePiece."""

import json
import re
from dataclasses import dataclass
from typing import Any

import gguf
from gguf.vocab import bytes_to_unicode

from shrinker.core import CourseError

# llama.cpp has the rules for splitting text into words built in, by name. These are told apart by their digits.
_SPLITTING = {r"|\p{N}{1,3}|": "llama-bpe", r"|\p{N}|": "qwen2"}
_BY_STEPS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
# llama.cpp ends a generation at the token in any of these fields, and has no field for a list.
_KEYS = gguf.Keys.Tokenizer
_STOP_FIELDS = (_KEYS.EOS_ID, _KEYS.EOT_ID, _KEYS.EOM_ID, _KEYS.FIM_SEP_ID, _KEYS.FIM_REP_ID, _KEYS.FIM_PAD_ID)


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    splitting: str | None
    """None for SentencePiece."""
    merges: list[list[str]]
    pieces: dict[int, str]
    size: int
    """The rows of the embedding. Some may have no token."""
    stops: list[int]
    """The tokens that end a generation. The tokenizer's own comes first."""
    templates: dict[str, str]
    """The chat templates, by name."""

    @classmethod
    def of(cls, tokenizer: Any, config: Any, generation: Any) -> "Vocabulary":
        """Describe `tokenizer` for a model with this config and this generation config."""
        size = config.vocab_size
        shared = size, _stop_tokens(tokenizer, config, generation), _templates(tokenizer)
        pieces = {number: piece for piece, number in tokenizer.get_vocab().items()}
        # A padding token is often added without a row of its own, which does no harm: the model never reads it.
        if beyond := sorted(number for number in pieces if number >= size and number != tokenizer.pad_token_id):
            raise CourseError(
                f"The tokenizer has {len(pieces):,} tokens, and the model's embedding only {size:,} rows, "
                f"so {pieces[beyond[0]]!r} has none.\n"
                "Use the tokenizer that the model was trained with, or call resize_token_embeddings and train it."
            )
        if _reads_bytes(tokenizer):  # llama.cpp wants at least one merge
            pieces |= {byte + tokenizer.offset: piece for byte, piece in bytes_to_unicode().items()}
            return cls(tokenizer, "gpt-2", [["<pad>", "<pad>"]], pieces, *shared)
        described = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
        model, first = described.get("model", {}), described.get("pre_tokenizer") or {}
        steps = first.get("pretokenizers", [first])
        patterns = "".join(step.get("pattern", {}).get("Regex", "") for step in steps)
        splitting = _BY_STEPS.get(tuple(step.get("type") for step in steps))
        splitting = next((name for sign, name in _SPLITTING.items() if sign in patterns), splitting)
        if model.get("type") != "BPE" or not (splitting or model["byte_fallback"]):
            raise CourseError(
                "This model's tokenizer is of a kind that the course cannot write as GGUF.\n"
                "Name a model with the tokenizer of Llama, Mistral, Qwen2, SmolLM or GPT-2."
            )
        return cls(tokenizer, None if model["byte_fallback"] else splitting, model["merges"], pieces, *shared)

    @property
    def is_tiny(self) -> bool:
        """Whether this is the tokenizer of the lessons' untrained model, which is borrowed from ByT5."""
        return _reads_bytes(self.tokenizer)

    @property
    def added(self) -> dict[int, str]:
        """The tokens that are matched whole before the rest of a text is split, such as the special ones."""
        tokens = self.tokenizer.added_tokens_decoder
        return {number: tokens[number].content for number in sorted(tokens) if number < self.size}

    @property
    def opening(self) -> int | None:
        """The token that the tokenizer puts before a text."""
        first: int = self.tokenizer("a")["input_ids"][0]
        return first if first == self.tokenizer.bos_token_id else None

    @property
    def appends_eos(self) -> bool:
        """Whether the tokenizer puts its end token after a text."""
        return not self.is_tiny and self.tokenizer("a")["input_ids"][-1] == self.tokenizer.eos_token_id

    @property
    def adds_space(self) -> bool:
        """Whether this is SentencePiece with a space before each text."""
        return not self.splitting and self.tokenizer.tokenize("a")[0].startswith("▁")

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        self.add_tokens_to(writer)
        for field, number in zip(_STOP_FIELDS[1:], self.stops[1:], strict=False):
            writer.add_uint32(field, number)
        # By hand, since the library lists the names in an order that changes from one run to the next.
        if names := sorted(set(self.templates) - {"default"}):
            keys = [re.sub("[^A-Za-z0-9]", "_", name) for name in names]
            for name, key in zip(names, keys, strict=True):
                writer.add_string(_KEYS.CHAT_TEMPLATE_N.format(name=key), self.templates[name])
            writer.add_array(_KEYS.CHAT_TEMPLATES, keys)
        if self.templates:
            writer.add_chat_template(self.templates["default"])

    def add_tokens_to(self, writer: gguf.GGUFWriter) -> None:
        """Write all that decides how a text becomes tokens."""
        size = self.size
        pieces = [self.pieces.get(number, f"[PAD{number}]") for number in range(size)]
        added = self.tokenizer.added_tokens_decoder
        writer.add_tokenizer_model("gpt2" if self.splitting else "llama")
        writer.add_tokenizer_pre(self.splitting or "default")
        writer.add_token_list(pieces)
        writer.add_token_types([self._kind(number, added.get(number)) for number in range(size)])
        if self.splitting:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:  # SentencePiece merges the pair with the highest score first
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(ranks.get(piece, len(self.merges))) for piece in pieces])
            writer.add_add_space_prefix(self.adds_space)
        roles = {role: getattr(self.tokenizer, f"{role}_token_id") for role in ("bos", "eos", "unk", "pad")}
        roles["eos"] = next(iter(self.stops), None)
        for role, number in roles.items():
            if number is not None and number < size:
                getattr(writer, f"add_{role}_token_id")(number)
        writer.add_add_bos_token(self.opening is not None)
        if self.appends_eos and not self.templates:  # llama.cpp would append it to a chat too, unlike transformers
            writer.add_add_eos_token(True)

    def _kind(self, number: int, added: Any) -> gguf.TokenType:
        if number not in self.pieces:
            return gguf.TokenType.UNUSED
        if added is not None:
            return gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
        is_byte = not self.splitting and re.fullmatch("<0x[0-9A-F]{2}>", self.pieces[number])
        return gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL


def _reads_bytes(tokenizer: Any) -> bool:
    return type(tokenizer).__name__ == "ByT5Tokenizer"


def _stop_tokens(tokenizer: Any, config: Any, generation: Any) -> list[int]:
    """Return the tokens at which transformers' `generate` stops, and the other special ones that are named as ends."""

    def named_in(source: Any) -> list[int]:
        named = getattr(source, "eos_token_id", None)
        return [] if named is None else [named] if isinstance(named, int) else list(named)

    # A config often keeps its class's default, which in another vocabulary is an ordinary token.
    special = [number for number in named_in(config) if number in tokenizer.added_tokens_decoder]
    stops = [*named_in(tokenizer), *(named_in(generation) or named_in(config)), *special]
    return [number for number in dict.fromkeys(stops) if 0 <= number < config.vocab_size]


def _templates(tokenizer: Any) -> dict[str, str]:
    templates = tokenizer.chat_template or {}
    if isinstance(templates, str):
        return {"default": templates}
    if templates and "default" not in templates:
        raise CourseError(
            f"The tokenizer has the chat templates {', '.join(templates)}, and none is the default.\n"
            'Save the one that llama.cpp should use as chat_template.jinja, or name it "default".'
        )
    return dict(templates)
