from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.numpy_helper import to_array
from torch import nn

from course_utils import CourseError, OnnxModel, Recipe, export_onnx, load_checkpoint, measure, train
from course_utils.compression.quantization import to_int8
from course_utils.layers.quantized import Quantizer
from course_utils.models import ResNet, plain_cnn
from course_utils.storage import export
from tests.helpers import modelopt_quantized, with_random_statistics


def scales(network):
    return [layer.log_scale.cpu().exp().item() for layer in network.modules() if isinstance(layer, Quantizer)]


def stored(path, operator, position):
    """Return the initializers that the nodes of one operator take as their input at `position`."""
    graph = onnx.load(path).graph
    tensors = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    names = [node.input[position] for node in graph.node if node.op_type == operator]
    return [tensors[name] for name in names if name in tensors]


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    """A calibrated network, the same after quantization-aware training, and the path of its file."""
    calibrated = to_int8(with_random_statistics(ResNet(8, (4, 8, 8), seed=0)), shapes.train.batches())
    recipe = Recipe(epochs=1, learning_rate=0.01, batch_size=25, weight_decay=0, mixed_precision=False)
    network = train(calibrated, shapes, recipe).model
    return calibrated, network, export_onnx(network, tmp_path_factory.mktemp("int8") / "model.onnx")


def test_the_scales_that_training_learned_are_in_the_file(trained):
    calibrated, network, path = trained
    assert sum(before != after for before, after in zip(scales(calibrated), scales(network), strict=True)) > 6
    assert sorted(scale.item() for scale in stored(path, "QuantizeLinear", 1)) == sorted(scales(network))
    per_channel = stored(path, "DequantizeLinear", 1)
    for _, layer, _ in network.layers_with_inputs():
        assert any(np.array_equal(scale, layer.log_scale.detach().cpu().exp()) for scale in per_channel)


def test_the_weights_are_int8_and_cannot_saturate_a_cpu_without_vnni(trained):
    *_, path = trained
    onnx.checker.check_model(path, full_check=True)
    weights = [array for array in stored(path, "DequantizeLinear", 0) if array.ndim > 1]
    assert len(weights) == 8
    assert {array.dtype for array in weights} == {np.dtype("int8")}
    assert 2 * 255 * max(np.abs(array.astype(int)).max() for array in weights) <= np.iinfo("int16").max


def test_onnx_runtime_runs_every_layer_in_an_integer_kernel(trained, tmp_path):
    *_, path = trained
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "as_run.onnx")
    onnxruntime.InferenceSession(path, options)
    kernels = Counter(node.op_type for node in onnx.load(tmp_path / "as_run.onnx").graph.node)
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QGemm"], kernels["Conv"]) == (7, 3, 1, 0)


def test_dead_channels_and_a_dead_layer_keep_their_biases(shapes, tmp_path):
    model = with_random_statistics(ResNet(8, (4, 8, 8), seed=0)).eval()
    model.conv1.weight.data[0] = 0
    model.bn1.weight.data[1] = 1e-20
    model.bn1.bias.data[:2] = 2
    model.layer2[0].conv2.weight.data[:] = 0
    model.layer3[0].bn1.bias.data[:] = -1e3  # so conv2 gets nothing but zeros
    file = OnnxModel(export_onnx(to_int8(model, shapes.train.batches()), tmp_path / "model.onnx"))
    expected = measure.predict(model, shapes.test)
    assert (measure.predict(file, shapes.test) - expected).abs().max() < 0.03 * expected.abs().max()


def two_layers():
    layers = [nn.Conv2d(3, 8, 3, 4), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)).eval()


def test_a_faint_channels_bias_that_grew_after_calibration_is_exported(shapes):
    model = two_layers()
    model[2].weight.data[:4] *= 1e-9
    network = to_int8(model, shapes.train.batches())
    network.steps.get_submodule("2").bias.data[:4] = 3
    network.steps.quantizers.get_submodule("2").log_scale.data.fill_(-4)  # a range that holds the 3
    expected = measure.predict(network, shapes.test)
    file = OnnxModel(export.onnx_bytes(network))
    torch.testing.assert_close(measure.predict(file, shapes.test), expected, atol=0.02, rtol=0)


def test_the_bias_after_constant_activations_is_exported_precisely(shapes):
    model = two_layers()
    model[0].bias.data[:] = -100
    model[2].weight.data *= 300  # as when a BatchNorm that saw no variance is folded in
    model[2].bias.data.uniform_(0, 0.5)
    file = OnnxModel(export.onnx_bytes(to_int8(model, shapes.train.batches())))
    expected = measure.predict(model, shapes.test)
    torch.testing.assert_close(measure.predict(file, shapes.test), expected, atol=0.01, rtol=0)


def test_model_optimizers_model_is_refused_as_it_is_and_exported_through_to_int8(shapes, tmp_path):
    simulated = modelopt_quantized(with_random_statistics(plain_cnn((4, 8))), shapes)
    with pytest.raises(CourseError, match="to_int8"):
        export_onnx(simulated, tmp_path / "model.onnx")
    path = export_onnx(to_int8(simulated, shapes.train.batches()), tmp_path / "model.onnx")
    assert stored(path, "QuantizeLinear", 1)[0] == pytest.approx(simulated[1].input_quantizer.amax.item() / 127)
    expected = measure.predict(simulated, shapes.test)
    assert (measure.predict(OnnxModel(path), shapes.test) - expected).abs().max() < 0.03 * expected.abs().max()


def test_a_file_with_wrong_scales_is_not_written(shapes, tmp_path, monkeypatch):
    def with_a_fault(network):
        exported = with_integers(network)
        next(exported.steps.integers.children()).weight_scale.mul_(0.5)
        return exported

    with_integers = export.with_integers
    monkeypatch.setattr(export, "with_integers", with_a_fault)
    network = to_int8(with_random_statistics(plain_cnn((4,))), shapes.train.batches())
    with pytest.raises(CourseError, match="differ from PyTorch"):
        export_onnx(network, tmp_path / "model.onnx")
    assert not list(tmp_path.glob("*.onnx"))


def test_rounding_noise_is_no_disagreement_even_where_the_logits_are_small(shapes, tmp_path):
    model = load_checkpoint("compact", "shapes").model  # it sees next to nothing in the check's random images
    file = OnnxModel(export_onnx(model, tmp_path / "model.onnx"))
    assert measure.accuracy(file, shapes.test) == pytest.approx(measure.accuracy(model, shapes.test), abs=2)


@pytest.mark.cifar10
@pytest.mark.parametrize(
    ("name", "kib", "flops", "least"), [("compact", 160, 36.9e6, 91.85), ("tiny", 110, 22.5e6, 92)]
)
def test_a_shipped_int8_file_meets_its_targets(request, tmp_path, name, kib, flops, least):
    shipped = load_checkpoint(name)
    file = OnnxModel(export_onnx(shipped.model, tmp_path / "model.onnx", classes=shipped.classes))
    assert file.bytes <= kib * 1024
    assert measure.count_flops(shipped.model) <= flops
    accuracy = measure.accuracy(file, request.getfixturevalue("cifar10").test)
    assert accuracy >= least
    assert accuracy == pytest.approx(shipped.record["test_accuracy"], abs=0.2)
