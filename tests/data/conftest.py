import io
import pickle
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from course_utils.data import cifar10
from course_utils.data._readers.cifar10_files import BINARY_BATCHES, PARQUET_FILES, PICKLED_BATCHES


class Miniature:
    """Random images in CIFAR-10's formats. Every copy comes in another order, as on the mirrors."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.training, self.test = (self.rng.integers(256, size=(n, 3073), dtype=np.uint8) for n in (50, 20))
        for records in (self.training, self.test):
            records[:, 0] = np.arange(len(records)) % 10

    def batches(self):
        return [*np.split(self.rng.permutation(self.training), 5), self.rng.permutation(self.test)]

    def binary(self):
        return {name: batch.tobytes() for name, batch in zip(BINARY_BATCHES, self.batches(), strict=True)}

    def pickled(self):
        return {
            name: pickle.dumps({b"labels": batch[:, 0].tolist(), b"data": batch[:, 1:].copy()}, protocol=4)
            for name, batch in zip(PICKLED_BATCHES, self.batches(), strict=True)
        }

    def pickled_by_python_2(self):
        """The official files' own opcodes: strings as bytes, numpy.core, and integers for dtype's flags."""

        def text(value):
            return b"T" + struct.pack("<i", len(value)) + value

        def batch_file(batch):
            dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\0K\1\x87R(K\3" + text(b"|") + b"NNNI-1\nI-1\nK\0tb"
            empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
            shape = b"I%d\nI3072\n\x86" % len(batch)
            pixels = empty + b"(K\1" + shape + dtype + b"\x89" + text(batch[:, 1:].tobytes()) + b"tb"
            labels = b"](" + b"".join(b"K%c" % label for label in batch[:, 0]) + b"e"
            return b"\x80\2}(" + text(b"data") + pixels + text(b"labels") + labels + b"u."

        return dict(zip(PICKLED_BATCHES, map(batch_file, self.batches()), strict=True))

    def parquet(self):
        files = {}
        for name, records in zip(PARQUET_FILES, map(self.rng.permutation, (self.training, self.test)), strict=True):
            cells = [{"bytes": self.png(record), "path": None} for record in records]
            buffer = io.BytesIO()
            parquet.write_table(pa.table({"img": cells, "label": records[:, 0].astype(np.int64)}), buffer)
            files[name] = buffer.getvalue()
        return files

    @staticmethod
    def png(record):
        buffer = io.BytesIO()
        Image.fromarray(record[1:].reshape(3, 32, 32).transpose(1, 2, 0)).save(buffer, "PNG")
        return buffer.getvalue()

    @staticmethod
    def archive(files):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(f"cifar-10-batches/{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        return buffer.getvalue()

    @staticmethod
    def write(folder, files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return folder


@pytest.fixture
def miniature(monkeypatch):
    copy = Miniature()
    parts = {"training": copy.training, "test": copy.test}
    monkeypatch.setattr(cifar10, "DIGESTS", {n: cifar10.set_digest(cifar10.record_keys(r)) for n, r in parts.items()})
    monkeypatch.setattr(cifar10, "VALIDATION_PER_CLASS", 2)
    return copy
