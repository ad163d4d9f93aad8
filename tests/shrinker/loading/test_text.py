import codecs

import pytest
import torch

from course_utils import CourseError
from shrinker.loading.language import reading
from shrinker.loading.language.reading import read_text
from shrinker.loading.language.text import load_text, tokenize_in_pieces
from tests import tiny_llamas

CLEAN = "Crème brûlée, 東京 and 🙂.\n\nA second line.\n"


def characters(text, **_):
    return {"input_ids": [ord(character) for character in text]}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_usual_encoding_reads_like_the_clean_file(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_bytes(CLEAN.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "a.txt") == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (codecs.BOM_UTF16_LE, "is empty"),
        ("brûlée".encode("cp1252"), "save it as UTF-8"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\0", "not text"),
        (b"A few words.", "has 12 tokens, and at least 2,570"),
        (b"x" * 5000, "larger than"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(reading, "LARGEST_FILE", 4096)
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(CourseError, match=message):
        load_text(characters, tmp_path / "a.txt")


@pytest.mark.parametrize(("name", "cause"), [("missing.txt", "Cannot read"), (".", "holds no text file")])
def test_a_wrong_path_is_named(tmp_path, name, cause):
    with pytest.raises(CourseError, match=cause):
        read_text(tmp_path / name)


def test_splits_share_no_token_and_labels_are_the_next_tokens(tmp_path):
    (tmp_path / "a.txt").write_text("".join(map(chr, range(1000, 1400))), encoding="utf-8")
    data = load_text(characters, tmp_path / "a.txt", window=9)
    splits = (data.train, data.calibration, data.validation, data.test)
    assert [len(split) for split in splits] == [28, 4, 4, 4]
    assert all(torch.equal(split.labels, split.tokens + 1) for split in splits)
    assert sum(len(torch.cat([split.tokens, split.labels]).unique()) for split in splits) == 400


def test_a_test_file_replaces_the_last_tenth_and_must_be_another_text(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 400)
    (tmp_path / "b.txt").write_text("b" * 20)
    data = load_text(characters, tmp_path / "a.txt", test=tmp_path / "b.txt", window=9)
    assert data.test.tokens.tolist() == [[ord("b")] * 9] * 2
    with pytest.raises(CourseError, match="trained on"):
        load_text(characters, tmp_path / "a.txt", test=tmp_path / "a.txt", window=9)


def test_the_default_text_does_not_repeat_its_training_passages_in_its_test():
    data = load_text(characters)
    train = "".join(map(chr, data.train.tokens.flatten().tolist()))
    assert not any("".join(map(chr, window)) in train for window in data.test.tokens.tolist())


def test_a_folder_reads_as_its_text_files_in_order_without_strays_or_copies(tmp_path):
    (tmp_path / "b").mkdir()
    files = {"a.txt": b"one\r\n", "b/Notes.MD": b"two", "C.txt": b"three", "copy.txt": b"one", "empty.txt": b""}
    for name, content in (files | {"._a.txt": b"\0\5", "Thumbs.db": b"\0", "photo.jpg": b"\xff"}).items():
        (tmp_path / name).write_bytes(content)
    assert read_text(tmp_path) == "one\n\ntwo\n\nthree"
    (tmp_path / "old.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(CourseError, match=r"old\.txt is not text"):
        read_text(tmp_path)


@pytest.mark.parametrize("kind", ["smollm", "llama-bpe", "sentencepiece"])
def test_a_long_text_is_tokenized_in_small_pieces_with_the_same_result(kind):
    tokenizer = tiny_llamas.tokenizer(kind)
    lengths = []
    prose = tiny_llamas.prose()[:9000] + "東京 é\n\n x_\n12 <s> a</s>\n" * 50

    def counting(piece, **options):
        lengths.append(len(piece))
        return tokenizer(piece, **options)

    tokens = tokenize_in_pieces(counting, prose, piece_length=7)
    assert tokens.tolist() == tokenizer(prose, add_special_tokens=False)["input_ids"]
    assert max(lengths) < 1000
