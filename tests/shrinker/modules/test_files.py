"""The file takes and gives what the module does, at any batch size and at lengths that it has not seen."""

import onnxruntime
import pytest
import torch
import transformers
from torch import nn

from course_utils import CourseError
from shrinker.core.batches import Arguments
from shrinker.runtimes.onnx.export import export_module
from shrinker.runtimes.onnx.parity import require_same_outputs
from shrinker.runtimes.onnx.session import OnnxModel
from shrinker.tasks.modules.inputs import open_module_task
from tests import tiny_encoders
from tests.tiny_modules import (
    Listener,
    Recurrent,
    Tagger,
    TwoHeads,
    negative_error,
    on,
    padded_tokens,
    task_for,
    two_inputs,
    waveforms,
)


def exported(model, all_inputs):
    return onnxruntime.InferenceSession(export_module(model, task_for(model, all_inputs).signature))


def outputs_of(file, **inputs):
    values = file.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {output.name: torch.from_numpy(value) for output, value in zip(file.get_outputs(), values, strict=True)}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_inputs_and_outputs_keep_their_names_and_types():
    model = TwoHeads()
    task = task_for(model, [two_inputs() for _ in range(3)])
    file = OnnxModel(export_module(model, task.signature))
    for count in (1, 5):
        values, kind = two_inputs(count)
        assert_close(outputs_of(file.session, kind=kind, values=300 * values), on(model, (300 * values, kind)))
    model.head.bias.data += 0.1
    with pytest.raises(CourseError, match="outputs differ"):
        require_same_outputs(model, file, [Arguments(two_inputs(), {})])


def test_a_waveform_may_have_any_length_and_squeeze_keeps_the_batch_axis():
    model = Listener()
    file = exported(model, waveforms(24))
    for shape in [(1, 1, 20), (3, 1, 1000)]:
        waveform = torch.randn(shape)
        assert_close(outputs_of(file, waveform=waveform), {"output": on(model, waveform).view(-1)})


def test_a_loop_over_a_free_axis_is_refused_with_the_way_out():
    class Stepwise(Tagger):
        def forward(self, tokens):
            return self.head(sum(self.words(tokens[:, step]) for step in range(tokens.shape[1])))

    with pytest.raises(CourseError, match=r"(?s)fixes a size.*Pad all inputs to one size"):
        exported(Stepwise(), padded_tokens(3))


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.14", reason="older exporters may fix a recurrent layer's length")
def test_a_recurrent_network_takes_any_length_also_when_exported_again(monkeypatch):
    monkeypatch.setenv("COURSE_DEVICE", "cpu")  # the simulated GPU has no recurrent cells
    model = Recurrent(nn.GRU)
    exported(model, padded_tokens(3))
    file = exported(model, padded_tokens(3))
    for shape in [(1, 1), (3, 25)]:
        tokens = torch.randint(30, shape)
        assert_close(outputs_of(file, tokens=tokens)["output"], on(model, tokens))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_encoder_gives_the_same_outputs_for_all_but_padding():
    model = Tagger()
    file = exported(model, padded_tokens())
    tokens = torch.randint(1, 30, (3, 20))
    tokens[0, 5:] = 0
    assert_close(outputs_of(file, tokens=tokens)["output"][tokens > 0], on(model, tokens)[tokens > 0])


@pytest.mark.slow
def test_a_model_of_transformers_takes_its_tokenizers_batches():
    model = tiny_encoders.network("bert", transformers.AutoModel, num_hidden_layers=1)
    texts = [text for text, _ in tiny_encoders.rows(24)]

    def encoded(*texts):
        return tiny_encoders.tokenizer()(*texts, padding=True, return_tensors="pt")

    file = exported(model, [encoded(texts[start : start + 3]) for start in range(0, 24, 3)])
    pairs = encoded(texts[:5], texts[5:10])
    with torch.no_grad():
        expected = model(**pairs)
    assert_close(outputs_of(file, **pairs), dict(expected))


def test_a_dictionary_that_forward_takes_whole_and_a_nested_output_get_plain_names():
    class Whole(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["left"] - batch["right"]), [batch["left"].sum(dim=1), None]

    model = Whole(3, 2)
    inputs = {"left": torch.randn(30, 3), "right": torch.randn(30, 3)}
    signature = open_module_task(model, ([(inputs, model(inputs)[0])],) * 3, negative_error, batch=1, seed=0).signature
    assert list(signature.inputs) == ["batch_left", "batch_right"] and signature.outputs == ["output_0", "output_1_0"]
