"""A file's latency as its number of weights, so that no test of `shrink` depends on a clock."""

import onnx

from course_utils.engine.shrinking import judging, layer_times, search


def pretended_race(self, files, seconds, int8_share=0.4):
    def ms(file):
        tensors = onnx.load_from_string(file if isinstance(file, bytes) else file.read_bytes()).graph.initializer
        weights = [each for each in map(onnx.numpy_helper.to_array, tensors) if each.ndim > 1]
        return sum(each.size * (int8_share if each.dtype == "int8" else 1) for each in weights) / 1000

    return [ms(file) for file in files]


def pretend_times(patch):
    patch.setattr(judging.Judge, "_race", pretended_race)
    patch.setattr(layer_times.LayerTimes, "__call__", lambda _, call: call.weights / 2500)
    patch.setattr(search, "_FASTNAS_SHARE", 0)
