"""Safetensors files with a kind, a format version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from shrinker.core.errors import CourseError
from shrinker.core.files import write_atomically


def digest(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the tensors' names, types, shapes and values, whatever their device or memory format."""
    sha = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        sha.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        sha.update(tensor.flatten().view(torch.uint8).numpy().data)
    return sha.hexdigest()


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], kind: str, version: int, fields: Mapping[str, Any]
) -> None:
    """Store `tensors`, with each of `fields` as JSON in the file's metadata."""
    # safetensors refuses tensors that share memory or are not contiguous.
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {**fields, "kind": kind, "format": version, "sha256": digest(plain)}
    metadata = {key: json.dumps(value) for key, value in header.items()}
    write_atomically(path, save(plain, metadata))


def read_tensors(path: Path, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and fields of a file of this `kind`, in format `version` or an older one."""
    if not path.is_file():
        raise CourseError(f"There is no {kind} file at {path}.\nCheck the path.")
    remedy = "Copy it again, or move it away and repeat the step that made it."
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kind") != json.dumps(kind):
                raise CourseError(f"{path} is not a {kind} of this course.\nName a file that the course wrote.")
            fields = {key: json.loads(value) for key, value in metadata.items()}
            if fields["format"] > version:
                raise CourseError(
                    f"{path} is in format {fields['format']}, and this release reads up to {version}.\n"
                    "Upgrade the course to open it."
                )
            # Cloned, so that no tensor keeps the file mapped.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise CourseError(f"{path} is damaged, or is not a {kind} ({error}).\n{remedy}") from error
    if fields.get("sha256") != digest(tensors):
        raise CourseError(f"{path} is damaged: its values do not match its checksum.\n{remedy}")
    return tensors, fields
