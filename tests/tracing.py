"""Tracing takes most of an export. Tests that export one architecture many times trace it only once."""

import functools

import torch
from onnxscript import ir
from torch.onnx._internal.exporter._registration import ONNXRegistry

_export = torch.onnx.export
_traced = {}


def keep_the_exporters_registry():
    """The exporter parses all of its operators again for every model."""
    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


def export_tracing_once(model, examples, **options):
    """As `torch.onnx.export`. A trace that did not fit would fail the course's own check of the logits."""
    tensors = model.state_dict()
    key = (repr(model), examples[0].shape, *((name, tensor.shape) for name, tensor in tensors.items()))
    if key not in _traced:
        _traced[key] = _export(model, examples, **options, optimize=False)
    traced = _traced[key]
    traced.apply_weights({name: tensors[name] for name in traced.model.graph.initializers if name in tensors})
    program = torch.onnx.ONNXProgram(ir.from_proto(traced.model_proto), None)
    program.optimize()
    return program
