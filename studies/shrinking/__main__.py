"""The benchmark's command line, and the measures that every method's file gets."""

import json
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from course_utils import OnnxModel
from course_utils.profiles import read_settings
from course_utils.run.inputs import image_source, starting_point
from course_utils.storage.export import onnx_bytes
from shrinker.core import user_path
from shrinker.core.allocator import keep_freed_memory
from shrinker.core.timing import benchmark
from shrinker.loading.classifiers.starting_point import StartingPoint
from studies import shrinking
from studies.common import Row, fill_in, image_options, list_parser, matching, work_folder
from studies.peers.int8 import OpenVinoModel
from studies.shrinking import peers
from studies.shrinking.commands import run_command
from studies.shrinking.originals import original


@dataclass(frozen=True)
class Sources:
    flowers: Path
    cifar10: str
    test_accuracies: dict[str, float] = field(default_factory=dict)
    """The originals', which take minutes to score."""


def measure(sources: Sources, settings: Row) -> Row:
    network, method, seed = settings["network"], settings["method"], settings["seed"]
    flags: Row = {"model": "baseline", "data": sources.cifar10}
    if network != "baseline":
        flags = original(network, sources.flowers) | {"data": sources.flowers}
    course_settings = read_settings(profile="quick", data=flags["data"], seed=seed)
    images = image_source(course_settings, None, flags.get("image_size"), None, may_lack_labels=False)
    start = starting_point(images, flags["model"], flags.get("weights"), None, flags.get("normalize"), seed)
    plain = onnx_bytes(start.model, image_shape=start.data.image_shape)
    flags |= {"seed": seed, "profile": "quick", "out": work_folder() / f"shrinking-{network}-{method}-{seed}"}
    options: Row = {"effort": peers.effort_of_run(start)} if method == "run" else {"minutes": shrinking.MINUTES}
    if method == "shrink_to_goal":
        method, options = "shrink", options | shrinking.GOAL
    started = time.monotonic()
    if method in ("shrink", "run"):
        content, facts = run_command(method, flags | options, 66 * shrinking.MINUTES)
        facts |= options
    else:
        content, facts = peers.IN_PROCESS[method](peers.Contest(start, plain, started + 60 * shrinking.MINUTES))
    facts = {"seconds": time.monotonic() - started} | facts
    if method == "shrink":
        report = json.loads((flags["out"] / "report.json").read_bytes())
        facts |= {key: report[key] for key in ("seconds", "met", "chosen", "candidates", "skipped")}
    if start.name not in sources.test_accuracies:
        sources.test_accuracies[start.name] = _test_accuracy(start, plain)
    facts["original_test_accuracy"] = sources.test_accuracies[start.name]
    return {"original": start.name, **facts, **(_figures(start, plain, content) if content else {})}


def _test_accuracy(start: StartingPoint, content: bytes) -> float:
    return peers.accuracy_of(content, start.data.test)


def _figures(start: StartingPoint, plain: bytes, content: bytes) -> Row:
    test = start.data.test
    models = [OnnxModel(plain), OnnxModel(content), OpenVinoModel(content, 1)]
    rounds = [benchmark([partial(model, test.images[:1] / 255) for model in models], 3) for _ in range(5)]
    return {
        "test_accuracy": _test_accuracy(start, content),
        "test_images": len(test),
        "original_bytes": len(plain),
        "bytes": len(content),
        **dict(zip(("original_ms", "latency_ms", "openvino_ms"), zip(*rounds, strict=True), strict=True)),
    }


if __name__ == "__main__":
    parser = list_parser(shrinking.__doc__, "shrinking")
    parser.add_argument("--flowers", type=user_path, required=True, help="the photos' folder")
    keep_freed_memory()
    with image_options(parser) as options:
        sources = Sources(options.flowers, options.data)
        fill_in(options.out, matching(shrinking.RUNS, options.only), partial(measure, sources))
