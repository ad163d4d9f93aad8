"""Files that users name as a model, but that hold no checkpoint of the course."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from shrinker.core import CourseError

_EXPORTED = {
    ".onnx": "an ONNX file",
    ".ort": "an ONNX Runtime file",
    ".tflite": "a TensorFlow Lite file",
    ".mlmodel": "a Core ML file",
    ".engine": "a TensorRT engine",
    ".pte": "an ExecuTorch file",
    ".pt2": "an exported PyTorch program",
}
_OTHER_FRAMEWORKS = {
    ".h5": "a Keras file",
    ".hdf5": "a Keras file",
    ".keras": "a Keras file",
    ".pb": "a TensorFlow file",
    ".msgpack": "a Flax file",
}
_PYTORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")


def refuse_other_formats(path: Path) -> None:
    """Refuse a file that PyTorch cannot prune or train, and say what it is."""
    suffix = path.suffix.lower()
    if suffix == ".gguf":
        raise CourseError(
            f"{path} is a GGUF file, which is already exported for llama.cpp.\n"
            "Name the transformers model that it was made from, as a folder or as hf:OWNER/MODEL."
        )
    if suffix in _EXPORTED:
        raise CourseError(
            f"{path} is {_EXPORTED[suffix]}. An exported model can be run, but not pruned or trained.\n"
            "Name the PyTorch model that it was made from: a checkpoint, a folder, or an architecture with --weights."
        )
    if suffix in _OTHER_FRAMEWORKS:
        raise CourseError(
            f"{path} is {_OTHER_FRAMEWORKS[suffix]}, and only PyTorch models can be compressed here.\n"
            "Convert it to a PyTorch state dict, and give that as --weights, with its architecture as --model."
        )


def refuse_foreign_model(path: Path) -> None:
    """Refuse a file that is plainly no checkpoint of the course. A damaged checkpoint is left to its reader."""
    try:
        with safe_open(path, framework="pt") as file:
            if "kind" in (file.metadata() or {}):  # `write_tensors` wrote it
                return
        holds_weights = True
    except (SafetensorError, OSError):
        refuse_other_formats(path)
        holds_weights = path.suffix.lower() in _PYTORCH_SUFFIXES or path.name.endswith(".pth.tar")
    may_be_part_of_model = holds_weights or path.name == "config.json"
    if may_be_part_of_model and path.with_name("config.json").is_file():
        raise CourseError(
            f"{path} is only one part of a model, and its config.json lies beside it.\n"
            f"Name the folder: --model {path.parent}. For a network of your own, give this file as --weights."
        )
    if holds_weights:
        raise CourseError(
            f"{path} is a file of PyTorch weights, not a checkpoint of this course, so its architecture is unknown.\n"
            "Give its state dict as --weights, and the architecture as --model: a torchvision name or FILE.py:FUNCTION."
        )
