"""The words in which a search says what it did."""

from torch import nn

from course_utils.engine.shrinking.judging import Judge, Standing
from course_utils.engine.shrinking.levers import BLOCKS, CHANNELS, LOW_RANK, RESOLUTION
from course_utils.engine.shrinking.targets import in_bytes
from course_utils.layers import factored, resolution, sizes
from course_utils.measure import weighted_layers

FASTNAS, DISTILLATION, INT8, SEARCH = "FastNAS", "distillation", "int8", "further cuts"
NO_TIME = "There was no time for it."
NOTHING_TO_CUT = "No further cut saves anything."
TOO_FEW_IMAGES = "The validation images are too few to show that a cut network keeps the limit."
LESSONS = {
    RESOLUTION: "08_your_own_model",
    BLOCKS: "07_deployment",
    FASTNAS: "02_fastnas_pruning",
    CHANNELS: "08_your_own_model",
    LOW_RANK: "12_low_rank",
    DISTILLATION: "06_distillation",
    INT8: "04_quantization",
}


def step(technique: str, detail: str) -> dict[str, str]:
    return {"technique": technique, "detail": detail, "lesson": LESSONS[technique]}


def steps_between(original: nn.Module, model: nn.Module, by_fastnas: bool, images_seen: int) -> list[dict[str, str]]:
    """All the rounds' steps, summed up by lever."""
    size = resolution.describe(model).get("normalize")
    removed = [name for name in sizes.removed(model) if name not in sizes.removed(original)]
    ranks = factored.describe(model).keys() - factored.describe(original).keys()
    now = {name: len(layer.weight) for name, layer in weighted_layers(model).items()}
    now |= {name: len(list(model.get_submodule(name).children())[-1].get_parameter("weight")) for name in ranks}
    widths = [(len(layer.weight), now[name]) for name, layer in weighted_layers(original).items() if name in now]
    narrowed = [(before, after) for before, after in widths if after < before]
    before, after = (sum(each) for each in zip((0, 0), *narrowed, strict=True))
    details = {
        RESOLUTION: size and f"{size[0]} × {size[1]} pixels inside the file",
        BLOCKS: ", ".join(name.removeprefix("network.") for name in removed),
        FASTNAS: by_fastnas and "the first choice of channels",
        CHANNELS: narrowed
        and (images_seen or not by_fastnas)
        and f"{counted(len(narrowed), 'layer')}, from {before:,} to {after:,} channels",
        LOW_RANK: ranks and f"{counted(len(ranks), 'layer')} factored",
        DISTILLATION: images_seen and f"on {images_seen:,} views of the images",
    }
    return [step(technique, str(detail)) for technique, detail in details.items() if detail]


def counted(count: float, thing: str) -> str:
    return f"{count:,g} {thing}{'' if count == 1 else 's'}"


def name_of(standing: Standing) -> str:
    return ", ".join(each["technique"] for each in standing.candidate.steps) or "the original"


def described(standing: Standing, judge: Judge) -> str:
    """One line for the progress display."""
    candidate = standing.candidate
    score = f"{judge.accuracy(candidate):.2f}% {'right' if judge.labelled else 'unchanged'}"
    verdict = "" if standing.accepted else f", rejected for {judge.binding_limit(candidate)[0]}"
    return (
        f"{candidate.number}. {name_of(standing)}: {standing.ms:.3g} ms, {in_bytes(candidate.bytes)}, {score}{verdict}"
    )
