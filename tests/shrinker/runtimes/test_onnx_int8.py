import onnx
import pytest
import torch
from torch import nn

from course_utils import OnnxModel, load_checkpoint
from course_utils.models import VisionTransformer
from course_utils.storage.export import onnx_bytes
from shrinker.runtimes.onnx import int8


@pytest.fixture(scope="module")
def float_file():
    return onnx_bytes(load_checkpoint("baseline", "shapes").model, ["a", "b"])


def error(content, float_file, images):
    return (OnnxModel(content)(images) - OnnxModel(float_file)(images)).square().mean()


def initializers(content):
    return [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load_from_string(content).graph.initializer]


def integer_weights(content):
    return [tensor for tensor in initializers(content) if tensor.dtype == "int8" and tensor.ndim > 1]


def test_the_file_is_small_fits_any_cpu_and_gains_from_its_corrected_biases(float_file, shapes, monkeypatch, caplog):
    batches = [shapes.train.images / 255]
    images = shapes.test.images / 255
    content = int8.quantized_file(float_file, batches)
    assert len(content) < 0.3 * len(float_file)
    assert max(abs(weight).max() for weight in integer_weights(content)) == 64
    assert OnnxModel(content).session.get_modelmeta().custom_metadata_map["classes"] == '["a", "b"]'
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    monkeypatch.setattr(int8, "correct_biases", lambda *_: None)
    uncorrected = int8.quantized_file(float_file, batches)
    assert error(content, float_file, images) < error(uncorrected, float_file, images)


def test_the_layers_that_are_named_stay_in_float(float_file, shapes):
    content = int8.quantized_file(float_file, [shapes.train.images[:8] / 255], in_float=range(5))
    assert int8.count_layers(float_file) == 20
    assert len(integer_weights(content)) == 15


def test_a_transformer_is_quantized_dynamically(shapes):
    float_file = onnx_bytes(VisionTransformer(hidden_widths=(128,)))
    content = int8.quantized_file(float_file, [])
    assert len(integer_weights(content)) == 4
    assert error(content, float_file, shapes.test.images / 255) < 1e-3
    assert "DynamicQuantizeLinear" in {node.op_type for node in onnx.load_from_string(content).graph.node}


def faint_channels(network):
    network[2].weight.data = network[2].weight.data.abs()
    network[2].weight.data[:16] *= torch.logspace(-9, -4, 16).view(-1, 1, 1, 1)
    network[2].bias.data[:16] = 1


def faint_features(network):
    network[-1].weight.data = network[-1].weight.data.abs()
    network[-1].weight.data[:8] *= torch.logspace(-8, -4, 8).view(-1, 1)
    network[-1].bias.data[:] = 1


def dead_channels_after_large_activations(network):
    network[0].weight.data *= 1000
    network[2].weight.data /= 1000
    network[2].weight.data[:16] = 0
    network[2].bias.data[:16] = 0.5


def constant_activations(network):
    network[0].bias.data[:] = -100
    network[2].weight.data *= 300  # as when a BatchNorm that saw no variance is folded in
    network[2].bias.data.uniform_(0, 0.2)


@pytest.mark.usefixtures("tracing_once")
@pytest.mark.parametrize(
    "spoil", [faint_channels, faint_features, dead_channels_after_large_activations, constant_activations]
)
def test_biases_survive_where_the_weights_or_the_inputs_vanish(spoil):
    layers = [nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 32, 3), nn.ReLU()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)).eval()
    spoil(network)
    images = torch.rand(16, 3, 8, 8)
    content = int8.quantized_file(onnx_bytes(network, image_shape=(3, 8, 8)), [images])
    assert (OnnxModel(content)(images) - network(images)).norm() < 0.02 * network(images).norm()
    biases = [tensor for tensor in initializers(content) if tensor.dtype == "int32"]
    assert max(abs(bias.astype(float)).max() for bias in biases) <= 2**30
