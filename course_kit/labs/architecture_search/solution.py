"""Lab E, solved."""

import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from course_utils.models.resnet import ResidualBlock, ResNet

Space = list[list[int]]
Times = dict[tuple[str, int], float]
Clock = Callable[[nn.Module, Tensor], float]


def sample(space: Space, count: int) -> Tensor:
    columns = [torch.tensor(choices)[torch.randint(len(choices), (count,))] for choices in space]
    return torch.stack(columns, dim=1)


def extract(supernet: Any, design: Tensor) -> ResNet:
    subnet = ResNet(**supernet.architecture() | {"inner_widths": design.tolist()})
    shared, state = supernet.state_dict(), {}
    for name, tensor in subnet.state_dict().items():
        corner = tuple(slice(size) for size in tensor.shape)
        state[name] = shared[name][corner]
    subnet.load_state_dict(state)
    return subnet.eval()


def recalibrated(supernet: ResNet, design: Tensor, calibration: Tensor) -> ResNet:
    subnet = extract(supernet, design).train()
    for layer in subnet.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        subnet(calibration)
    return subnet.eval()


def expected_accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    with torch.no_grad():
        logits = torch.cat([model(batch) for batch in images.split(128)])
    right = logits.softmax(dim=1).gather(1, labels[:, None])
    return 100 * right.mean().item()


def clock(module: nn.Module, x: Tensor) -> float:
    x = x.contiguous(memory_format=torch.channels_last)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        readings = timeit.repeat(lambda: module(x), number=1, repeat=7)
    torch.set_num_threads(threads)
    return 1000 * min(readings)


def latency_table(supernet: ResNet, space: Space, clock: Clock) -> Times:
    x = torch.rand(32, 3, 32, 32)
    stem = nn.Sequential(supernet.normalize, supernet.conv1, supernet.bn1, nn.ReLU())
    table = {("stem", 0): clock(stem, x)}
    x = stem(x).detach()
    for (name, block), widths in zip(supernet.blocks().items(), space, strict=True):
        for width in widths:
            table[name, width] = 0.0
            if width:
                narrow = ResidualBlock(x.shape[1], width, block.conv2.out_channels, block.conv1.stride[0])
                table[name, width] = clock(narrow.eval(), x)
        x = block(x).detach()
    return table


def predict_latency(table: Times, names: list[str], designs: Tensor) -> Tensor:
    times = []
    for widths in designs.tolist():
        blocks = sum(table[name, width] for name, width in zip(names, widths, strict=True))
        times.append(table["stem", 0] + blocks)
    return torch.tensor(times)


def sample_within(space: Space, fits: Callable[[Tensor], Tensor], count: int) -> Tensor:
    found = torch.empty(0, len(space), dtype=torch.int64)
    while len(found) < count:
        drawn = sample(space, 256)
        found = torch.cat([found, drawn[fits(drawn)]])
    return found[:count]


def features(designs: Tensor, space: Space) -> Tensor:
    largest = torch.tensor([max(choices) for choices in space])
    shares = designs / largest
    return shares**0.25


def fit_predictor(designs: Tensor, scores: Tensor, space: Space) -> Callable[[Tensor], Tensor]:
    rows = features(designs, space)
    mean_row, mean_score = rows.mean(dim=0), scores.mean()
    centred = rows - mean_row
    gram = centred.T @ centred + 0.01 * torch.eye(rows.shape[1])
    weights = torch.linalg.solve(gram, centred.T @ (scores - mean_score))
    return lambda others: mean_score + (features(others, space) - mean_row) @ weights


def crossover(parents: Tensor, count: int) -> Tensor:
    mothers, fathers = parents[torch.randint(len(parents), (2, count))]
    return torch.where(torch.rand(mothers.shape) < 0.5, mothers, fathers)


def mutate(designs: Tensor, space: Space, rate: float) -> Tensor:
    redrawn = torch.rand(designs.shape) < rate
    return torch.where(redrawn, sample(space, len(designs)), designs)


def select(designs: Tensor, fitness: Callable[[Tensor], Tensor], count: int) -> Tensor:
    distinct = designs.unique(dim=0)
    return distinct[fitness(distinct).argsort(descending=True)[:count]]


def evolve(space: Space, fitness: Callable[[Tensor], Tensor], fits: Callable[[Tensor], Tensor]) -> Tensor:
    parents = select(sample_within(space, fits, 200), fitness, 50)
    for _ in range(30):
        children = mutate(crossover(parents, 200), space, 0.2)
        parents = select(torch.cat([parents, children[fits(children)]]), fitness, 50)
    return parents


def search(supernet: Any, space: Space, clock: Clock, score: Callable[[Tensor], float], limit: float) -> Tensor:
    table, names = latency_table(supernet, space, clock), list(supernet.blocks())

    def fits(designs: Tensor) -> Tensor:
        return predict_latency(table, names, designs) <= limit

    tried = sample_within(space, fits, 20).unique(dim=0)
    scores = torch.tensor([score(design) for design in tried])
    for _ in range(5):
        best = evolve(space, fit_predictor(tried, scores, space), fits)
        fresh = best[~(best[:, None] == tried).all(dim=2).any(dim=1)][:4]
        tried, scores = torch.cat([tried, fresh]), torch.cat([scores, torch.tensor([score(row) for row in fresh])])
    return tried[scores.topk(5).indices]
