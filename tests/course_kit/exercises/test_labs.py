import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from course_kit.labs import NAMES, load_lab, scoring
from course_kit.labs.evaluation import draw_cases, evaluate_target, evaluate_task
from course_kit.labs.lab import Goal, Outcome
from course_utils import CourseError, load_results
from course_utils.exercises import start_lab
from course_utils.exercises.labs.gptq_awq.tail import Tail
from course_utils.language.model import load_language_model
from studies import lab_targets
from tests.helpers import GIVEN_DATA

LABS = {name[0]: load_lab(name) for name in NAMES}
TASKS = {f"{letter}.{task.name}": (lab, task) for letter, lab in LABS.items() for task in lab.tasks}
every_task = pytest.mark.parametrize(("lab", "task"), TASKS.values(), ids=TASKS)


def stub(*_):
    raise NotImplementedError


def by_work_done(module, x):
    output = module(x[:1])[0]
    return output[0].numel() * sum(map(torch.numel, module.parameters())) / 1e6 + output.numel() / 1e4


def verdict_on(name, source, seed=0):
    """On an answer that is typed into a notebook where all else is solved."""
    lab, task = TASKS[name]
    exec(source, names := lab.solved())
    return evaluate_task(lab, task, names, seed)


@pytest.mark.parametrize("lab", LABS.values(), ids=LABS)
def test_a_lab_is_a_whole_algorithm(lab):
    assert len(lab.tasks) >= 8
    assert sum(bool(line) for name in lab.blanks() for line in lab.body(name).splitlines()) >= 60


@every_task
def test_the_solution_passes_alone_on_any_seed_and_the_stub_does_not(lab, task):
    names = lab.solved()
    names.update(dict.fromkeys(set(lab.blanks()) - {task.name}, stub))
    before = dict(names)
    assert {evaluate_task(lab, task, names, seed).message for seed in (0, 1, 2**32 - 1)} == {f"{task.name}: correct."}
    assert names == before
    assert evaluate_task(lab, task, {task.name: stub}).status == evaluate_task(lab, task, {}).status == "not attempted"


@every_task
def test_each_usual_mistake_gets_its_own_advice(lab, task):
    if task.name == "fake_quantize" and torch.func.grad(lambda x: x.clamp(0, 1))(torch.tensor(1.0)):
        pytest.skip("in this PyTorch, clamp passes a gradient at its bounds, which makes two of the mistakes the same")
    said = [evaluate_task(lab, task, lab.solved(**{task.name: edit})).message for edit in task.mistakes.values()]
    assert said == [f"{task.name}: not yet. {advice}" for advice in task.mistakes]


@every_task
def test_nonsense_and_the_packages_own_solution_earn_nothing(lab, task):
    answers = {
        "`return` missing": lambda *_: None,
        "not yet": lambda *_: "12",
        "ZeroDivisionError": lambda *_: 1 / 0,
        "does the work for it": getattr(lab.solution, task.name),
    }
    for advice, answer in answers.items():
        verdict = evaluate_task(lab, task, {task.name: answer})
        assert verdict.status == "wrong" and advice in verdict.message


@pytest.mark.parametrize(
    ("name", "source", "advice"),
    [
        (
            "b.fold",
            "from torch.nn.utils import fuse_conv_bn_eval as f\ndef fold(c, n): return f(c, n).weight, f(c, n).bias",
            "calls torch.nn.utils.fusion",
        ),
        (
            "b.quantize",
            "from course_utils.layers.quantized import fake_quantize\n"
            "def quantize(x, g): return (fake_quantize(x, g[0], -g[1], 255 - g[1]) / g[0] + g[1]).round().byte()",
            "calls course_utils.layers",
        ),
        (
            "c.recalibrate",
            "from shrinker.passes.batchnorm import recalibrate as ready_made\n"
            "def recalibrate(model, batches): return ready_made(model, [images for images, _ in batches])",
            "calls shrinker.passes",
        ),
        (
            "b.integer_conv",
            "def integer_conv(q, z, w, b, s): return F.conv2d(q.float() - z, w.float(), b.float(), s, 1).int()",
            "makes floats",
        ),
        ("a.narrow_batchnorm", "def narrow_batchnorm(n, k): n.bias.data = n.bias[k]; return n", "changes one of its"),
        ("d.nearest", "def nearest(v, c): return v", "is of torch.float32, and should be of torch.int64"),
        ("a.patches", "def patches(x): return x", "lab.cases(patches)[0]"),
    ],
)
def test_a_wrong_answer_is_told_why(name, source, advice):
    before = sys.gettrace()
    assert advice in verdict_on(name, source).message and sys.gettrace() is before


ANOTHER_WAY = {
    "a.narrow_block": """
def narrow_block(block, width, x):
    keep, block = importance(block, x).argsort()[-width:].sort().values, copy.deepcopy(block)
    block.conv1, block.conv2 = narrow_conv(block.conv1, keep, 0), narrow_conv(block.conv2, keep, 1)
    block.bn1 = narrow_batchnorm(block.bn1, keep)
    return block""",
    "a.least_squares": """
def least_squares(rows, targets, damping=1e-3):
    x, y = (rows - rows.mean(0)).double(), (targets - targets.mean(0)).double()
    weight = (y.T @ x @ (x.T @ x + damping * x.square().sum(0).mean() * torch.eye(x.shape[1])).inverse()).float()
    return weight, (targets - rows @ weight.T).mean(0)""",
    "a.refit": """
def refit(block, x, wanted):
    block, targets = copy.deepcopy(block), (wanted - block.shortcut(x)).movedim(1, -1).flatten(0, 2)
    weight, bias = least_squares(patches(inner(block, x)), targets)
    gain = (block.bn2.weight / (block.bn2.running_var + block.bn2.eps).sqrt()).detach()
    block.conv2.weight.data = (weight / gain[:, None]).reshape(block.conv2.weight.shape)
    block.bn2.bias.data = bias + gain * block.bn2.running_mean
    return block""",
    "b.integer_conv": "def integer_conv(q, z, w, b, s): return F.conv2d(q.int() - z, w.int(), b, s, 1)",
    "b.prepare_conv": """
def prepare_conv(conv, norm, a, b):
    (integers, scales), bias = quantize_weights(fold(conv, norm)[0]), fold(conv, norm)[1]
    layer = dict(zip(("multiplier", "shift"), fixed_point(scales / b[0] * a[0])), in_zero=a[1], out_zero=b[1])
    return layer | {"weight": integers, "bias": (bias / a[0] / scales).round().int(), "stride": conv.stride[0]}""",
    "d.kmeans": """
def kmeans(values, count, rounds=20):
    book = torch.linspace(values.min(), values.max(), count)
    for _ in range(rounds):
        for entry in (clusters := nearest(values, book)).unique():
            book[entry] = values[clusters == entry].mean()
    return book""",
    "d.retrain": """
def retrain(model, masks, batches, rate):
    weights = weights_of(model := copy.deepcopy(model))
    for name, mask in masks.items():
        weights[name].data[~mask] = 0
        weights[name].register_hook(mask.mul)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    return descend(model, batches, optimizer, optimizer.step)""",
    "d.code_lengths": """
def code_lengths(counts):
    groups, lengths = [[s] for s, count in enumerate(counts) if count][::-1], [0] * len(counts)
    while len(groups) > 1 or not any(lengths):
        groups.sort(key=lambda group: sum(counts[s] for s in group))
        groups = [sum(groups[:2], []), *groups[2:]]
        lengths = [length + (s in groups[0]) for s, length in enumerate(lengths)]
    return lengths""",
}


@pytest.mark.parametrize("name", ANOTHER_WAY)
def test_answers_reached_another_way_pass(name):
    assert {verdict_on(name, ANOTHER_WAY[name], seed).message for seed in range(5)} == {f"{name[2:]}: correct."}


def test_a_cell_waits_for_what_its_functions_build_on(capsys):
    names = LABS["d"].solved(nearest=("argmin", "argmax"))
    lab = start_lab("d_deep_compression", names)
    assert lab.check(names["share"]).status == "correct" and not lab.ready(names["share"])
    assert capsys.readouterr().out.endswith("This cell waits for: nearest.\n")
    names["nearest"] = LABS["d"].solved()["nearest"]
    assert lab.ready(names["share"]) and len(lab.cases(names["nearest"])[0]) == 2
    lab.hint(names["deep_compress"])
    assert capsys.readouterr().out.strip() == LABS["d"].advice


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("[score(design) for design in sample(space, 41)]", "more than 40 times"),
        ("sample(space, 1).repeat(5, 1)", "5 different designs"),
        ("sample(space, 5) + 1", "is no design"),
    ],
)
def test_a_search_that_breaks_the_rules_is_told_which(body, advice, monkeypatch):
    lab = LABS["e"]
    monkeypatch.setattr(lab.solution, "clock", by_work_done)
    exec(f"def search(supernet, space, clock, score, limit): return {body}", names := lab.solved())
    assert advice in evaluate_target(lab, names, lab.grading_trial(0))[0].message


def test_bad_input_is_explained():
    with pytest.raises(CourseError, match="Choose one of: a_channel_pruning"):
        start_lab("a", {})
    with pytest.raises(CourseError, match=r"Pass globals\(\)"):
        start_lab(NAMES[0], globals)
    with pytest.raises(CourseError, match="no check for 'stub'"):
        start_lab(NAMES[0], {}).check(stub)


def test_marks_come_from_unseen_inputs_and_the_target_has_its_own(monkeypatch):
    lab, task = TASKS["b.fold"]
    lab = replace(
        lab,
        tasks=[task, TASKS["b.choose_grid"][1]],
        goals=[Goal("size", at_most=3)],
        attempt=lambda work, _: Outcome([len(work.choose_grid(torch.ones(1)))], None),
        grading_trial=lambda seed: SimpleNamespace(seed=seed, is_full=True),
    )
    monkeypatch.setattr(scoring, "load_lab", lambda _: lab)
    names = lab.solved()
    memorised = names["fold"](*draw_cases(task, 0)[0])
    names["fold"] = lambda *_: memorised
    assert evaluate_task(lab, task, names).status == "correct"
    before, marks = scoring.score_lab("b_integer_inference", ["a notebook"], names)
    assert [status for status, _ in marks.results.values()] == ["wrong", "correct", "correct"]
    assert (before.points, before.results["b.target"][0], marks.points) == (35, "did not end", 65)
    names["choose_grid"] = lab.solution.choose_grid
    assert list(scoring.score_lab("b_integer_inference", [], names))[-1].points == 0


def test_the_targets_part_the_measured_solutions_from_the_shortcuts():
    rows = load_results("lab_targets")
    assert sorted(str(row["settings"]) for row in rows) == sorted(
        str({"dataset": "cifar10"} | settings) for settings in lab_targets.RUNS
    )
    for row in rows:
        lab, arm = load_lab(row["settings"]["lab"]), row["settings"]["arm"]
        lab.solved(**lab_targets.SHORTCUTS[row["settings"]["lab"]].get(arm, {}))
        assert all(goal.met_by(row["figures"][goal.label]) for goal in lab.goals) == (arm == "solution"), row


@pytest.mark.slow
@pytest.mark.usefixtures("cifar10")
@pytest.mark.parametrize("letter", LABS)
def test_the_solution_reaches_the_target_on_unseen_images(letter, monkeypatch):
    lab = LABS[letter]
    # A busy machine's readings would decide which designs fit.
    monkeypatch.setattr(LABS["e"].solution, "clock", by_work_done)
    lab = replace(lab, goals=[Goal(goal.label, at_least=0) if "speed-up" in goal.label else goal for goal in lab.goals])
    monkeypatch.setenv("COURSE_DATA", GIVEN_DATA)
    trial = lab.grading_trial(7)
    if letter == "f" and not trial.is_full:
        pytest.skip("SmolLM2 is not in the cache")
    assert trial.is_full and evaluate_target(lab, lab.solved(), trial)[0].message == "target: reached."


def test_lab_f_leaves_out_the_first_tokens_divergence():
    tail = Tail(load_language_model("tiny")[0], depth=1)
    hidden = tail.before(torch.arange(8)[None])
    changed = {name: weight.roll(1, dims=0) for name, weight in tail.weights().items()}
    replaced = {f"{name}.weight": weight for name, weight in changed.items()}
    original = tail.head(tail.blocks(hidden))[0]
    other = tail.head(torch.func.functional_call(tail.blocks, replaced, hidden))[0]
    by_token = (original.softmax(-1) * (original.log_softmax(-1) - other.log_softmax(-1))).sum(-1)
    assert tail.divergences(hidden, changed, {}) == pytest.approx([by_token[1:].mean().item(), 0], rel=1e-3)
    assert by_token[1:].mean().item() != pytest.approx(by_token.mean().item(), rel=1e-3)


@pytest.mark.parametrize("name", [name for name in NAMES if load_lab(name).recipe])
def test_a_check_of_the_recipe_points_to_the_target(name):
    recipe = load_lab(name).recipe
    lab = start_lab(name, names := load_lab(name).solved())
    verdict = lab.check(names[recipe])
    assert verdict.status == "not checked" and "lab.finish(lesson)" in verdict.message
    with pytest.raises(CourseError, match="only the target can check it"):
        lab.cases(names[recipe])
    exec(f"def {recipe}(*_):\n    'A docstring.'\n    raise NotImplementedError", names)
    assert lab.check(names[recipe]).message == f"{recipe}: not attempted."


def test_a_cell_can_wait_for_the_recipe_and_a_given_function_has_no_check(capsys):
    lab = start_lab("d_deep_compression", names := LABS["d"].solved())
    assert lab.ready(names["deep_compress"])
    exec("def deep_compress(*_): raise NotImplementedError", names)
    assert not lab.ready(names["deep_compress"])
    assert capsys.readouterr().out == "This cell waits for: deep_compress.\n"
    with pytest.raises(CourseError, match="descend comes with the lab"):
        lab.check(names["descend"])
