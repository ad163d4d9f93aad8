import sys
from importlib.util import find_spec

import pytest
import torch

from course_utils import CourseError, OnnxModel, Recipe, load_checkpoint, measure
from course_utils.models import ResNet
from course_utils.storage.export import onnx_bytes
from studies.peers import colab_loop, group_pruner, import_peer, int8


def needs(module):
    skip = pytest.mark.skipif(find_spec(module) is None, reason=f"{module} comes with the extra `peers`")
    return lambda test: pytest.mark.peers(skip(test))


def test_a_missing_peer_is_named_with_its_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_pruning", None)
    with pytest.raises(CourseError, match=r"install.*torch-pruning"):
        import_peer("torch_pruning")


def test_the_colab_loop_learns_and_counts_its_images(shapes, small_resnet):
    def loss():
        with torch.no_grad():
            return measure.cross_entropy(small_resnet.train()(shapes.train.images / 255), shapes.train.labels)

    before, recipe = loss(), Recipe(epochs=3, learning_rate=0.05, batch_size=20)
    assert list(colab_loop.epochs(small_resnet, shapes.train, recipe, seed=0)) == [100, 200, 300]
    assert loss() < before


@needs("torch_pruning")
def test_the_group_pruner_stops_just_under_the_budget():
    model = ResNet(8, seed=0)
    budget = measure.count_flops(model) / 2
    assert 0.9 * budget < measure.count_flops(group_pruner.prune(model, budget)) <= budget


@needs("nncf")
def test_every_int8_peer_keeps_a_trained_models_answers_without_telemetry(shapes):
    model, images = load_checkpoint("baseline", "shapes").model.cpu(), shapes.test.images / 255
    content = onnx_bytes(model)
    peers = [
        OnnxModel(int8.through_quantize_static(content, [images])),
        int8.OpenVinoModel(int8.through_nncf(content, [images]), batch_size=16),
        int8.OpenVinoModel(content, batch_size=16),
    ]
    for peer in peers:
        assert (peer(images).argmax(1) != model(images).argmax(1)).sum() <= 2
    assert sys.modules["openvino_telemetry"] is None
