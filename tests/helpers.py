import copy
import os

import torch
from torch import nn

from course_utils.compression import criteria, sparsity
from course_utils.compression.model_optimizer import quietly, require_model_optimizer, skip_cuda_extension

GIVEN_DATA = os.environ.get("COURSE_DATA", "shapes")


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name].cpu(), theirs[name].cpu()) for name in ours)


def with_random_statistics(model):
    """A new BatchNorm is the identity, which would hide a wrong fold. Some of these scales are negative."""
    generator = torch.Generator().manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1.5, generator=generator)[::3] *= -1
            layer.bias.data.uniform_(-0.5, 0.5, generator=generator)
            layer.running_mean.uniform_(-0.5, 0.5, generator=generator)
            layer.running_var.uniform_(0.5, 2, generator=generator)
    return model


def modelopt_quantized(model, data, weight_bits=8, input_bits=8):
    require_model_optimizer()
    skip_cuda_extension()
    import modelopt.torch.quantization as mtq

    config = copy.deepcopy(mtq.INT8_DEFAULT_CFG)
    entries = {entry["quantizer_name"]: entry for entry in config["quant_cfg"]}
    entries["*weight_quantizer"]["cfg"]["num_bits"] = weight_bits
    entries["*input_quantizer"]["cfg"]["num_bits"] = input_bits
    with quietly():
        return mtq.quantize(copy.deepcopy(model).eval(), config, lambda each: each(data.train.images / 255))


def narrowed(model, share=0.3):
    return sparsity.remove_channels(
        model, sparsity.select(sparsity.per_channel(model, criteria.magnitude(model)), share)
    )
