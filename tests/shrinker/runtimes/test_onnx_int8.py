import onnx
import pytest
import torch
from torch import nn

from course_utils import OnnxModel, load_checkpoint
from course_utils.models import VisionTransformer
from course_utils.storage.export import onnx_bytes
from shrinker.runtimes.onnx import int8


@pytest.fixture(scope="module")
def plain():
    return onnx_bytes(load_checkpoint("baseline", "shapes").model, ["a", "b"])


def error(content, plain, images):
    return (OnnxModel(content)(images) - OnnxModel(plain)(images)).square().mean()


def integer_weights(content):
    tensors = map(onnx.numpy_helper.to_array, onnx.load_from_string(content).graph.initializer)
    return [each for each in tensors if each.dtype == "int8" and each.ndim > 1]


def test_the_file_is_small_fits_any_cpu_and_gains_from_its_corrected_biases(plain, shapes, monkeypatch, caplog):
    batches, images = [shapes.train.images / 255], shapes.test.images / 255
    content = int8.quantized_file(plain, batches)
    assert len(content) < 0.3 * len(plain) and max(abs(each).max() for each in integer_weights(content)) == 64
    assert OnnxModel(content).session.get_modelmeta().custom_metadata_map["classes"] == '["a", "b"]'
    assert not [each for each in caplog.records if each.levelname == "WARNING"]
    monkeypatch.setattr(int8, "_correct_biases", lambda *_: None)
    assert error(content, plain, images) < error(int8.quantized_file(plain, batches), plain, images)


def test_the_layers_that_are_named_stay_in_float(plain, shapes):
    content = int8.quantized_file(plain, [shapes.train.images[:8] / 255], in_float=range(5))
    assert int8.count_layers(plain) == 20 and len(integer_weights(content)) == 15


def test_a_transformer_measures_its_ranges_as_it_runs(shapes):
    plain, images = onnx_bytes(VisionTransformer(hidden_widths=(128,))), shapes.test.images / 255
    content = int8.quantized_file(plain, [])
    assert len(integer_weights(content)) == 4 and error(content, plain, images) < 1e-3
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
    network[2].weight.data[:16], network[2].bias.data[:16] = 0, 0.5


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
    tensors = map(onnx.numpy_helper.to_array, onnx.load_from_string(content).graph.initializer)
    assert max(abs(tensor.astype(float)).max() for tensor in tensors if tensor.dtype == "int32") <= 2**30
