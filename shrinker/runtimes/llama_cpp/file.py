"""Writing a GGUF file, one tensor at a time."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from shrinker.core import CourseError
from shrinker.core.files import drafted
from shrinker.layers.grids import Stored
from shrinker.loading.language.parts import ARCHITECTURES, Llama
from shrinker.passes.rounding.gptq import to_nearest
from shrinker.runtimes.llama_cpp.vocabulary import Vocabulary


def require_storable(weight: Tensor, name: str) -> None:
    if not all(abs(float(each)) <= torch.finfo(torch.float16).max for each in weight.detach().aminmax()):
        raise CourseError(f"{name} holds NaN, or values too large for float16.\nLoad an intact checkpoint.")


def write(
    path: Path,
    model: Llama,
    vocabulary: Vocabulary,
    formats: Mapping[str, str],
    rounded: Callable[[str], Stored | None],
) -> None:
    """`formats` is by matrix. Where `rounded(name)` has nothing, the weight goes to the nearest level."""
    architecture = ARCHITECTURES[type(model.skeleton).__name__]
    writer = gguf.GGUFWriter(None, architecture)
    _describe(writer, model, formats)
    vocabulary.add_to(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], model.depth)
    for name, shape in model.shapes.items():
        kind = gguf.GGMLQuantizationType[formats.get(name, "F32")]
        row = gguf.quant_shape_to_byte_shape(shape, kind)
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        writer.add_tensor_info(theirs, row, np.dtype(np.uint8), int(np.prod(row)), kind)
    if (slowing := _slowing(model)) is not None:
        writer.add_tensor_info("rope_freqs.weight", slowing.shape, slowing.dtype, slowing.nbytes)
    with drafted(path) as draft:
        try:
            writer.write_header_to_file(draft)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name in model.shapes:
                format = formats.get(name, "F32")
                data = (rounded(name) or to_nearest(model.read(name), format)).data
                if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
                    data = _in_pairs(data, _head_width(model))
                writer.write_tensor_data(data.contiguous().numpy())
            if slowing is not None:
                writer.write_tensor_data(slowing)
        finally:
            writer.close()


def write_in_16_bits(path: Path, model: Llama, vocabulary: Vocabulary) -> None:
    write(path, model, vocabulary, dict.fromkeys(model.matrices, "F16"), lambda _: None)


def _describe(writer: gguf.GGUFWriter, model: Llama, formats: Mapping[str, str]) -> None:
    config, width = model.config, _head_width(model)
    weights = Counter[str]()
    for name, format in formats.items():
        weights[format] += int(np.prod(model.shapes[name]))
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{weights.most_common(1)[0][0]}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(model.context)
    writer.add_block_count(model.depth)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _head_width(model: Llama) -> int:
    return int(model.skeleton.model.layers[0].self_attn.head_dim)


def _slowing(model: Llama) -> np.ndarray | None:
    """By how much a model that was stretched to a longer context turns each pair of channels more slowly."""
    rope, width = model.config.rope_parameters, _head_width(model)
    if rope["rope_type"] == "default":
        return None
    slowing: Tensor = rope["rope_theta"] ** (-torch.arange(0, width, 2) / width) / model.rotary.inv_freq
    return slowing.float().numpy()


def _in_pairs(rows: Tensor, head_width: int) -> Tensor:
    """transformers rotates a head's channel i with channel i + half. llama.cpp's Llama rotates neighbours."""
    return rows.reshape(-1, 2, head_width // 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)
