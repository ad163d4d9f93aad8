"""Lesson 03's exercises."""

from collections.abc import Callable

from scipy import stats

from course_kit.exercises.checking import Exercise


def recovered_share(dense: float, subnet: float, fine_tuned: float) -> float:
    return (fine_tuned - subnet) / (dense - subnet)


def scratch_epochs(dense_epochs: float, tuning_epochs: float, flops_share: float) -> float:
    return dense_epochs / flops_share + tuning_epochs


def should_stop(accuracies: list[float], patience: int) -> bool:
    first_best = accuracies.index(max(accuracies))
    return len(accuracies) - 1 - first_best >= patience


def _counts_ties(accuracies: list[float], patience: int) -> bool:
    return accuracies[::-1].index(max(accuracies)) >= patience


def _compares_neighbours(accuracies: list[float], patience: int) -> bool:
    recent = accuracies[-patience - 1 :]
    return len(recent) > patience and recent == sorted(recent, reverse=True)


def paired_gap(first: list[float], second: list[float]) -> tuple[float, float]:
    differences = [one - other for one, other in zip(first, second, strict=True)]
    count = len(differences)
    mean = sum(differences) / count
    variance = sum((difference - mean) ** 2 for difference in differences) / (count - 1)
    return mean, float(stats.t.ppf(0.975, count - 1) * (variance / count) ** 0.5)


def _with_margin_times(factor: Callable[[int], float]) -> Callable[[list[float], list[float]], tuple[float, float]]:
    """Return `paired_gap` with its margin multiplied by `factor(number of seeds)`."""
    return lambda first, second: (paired_gap(first, second)[0], factor(len(first)) * paired_gap(first, second)[1])


EXERCISES = (
    Exercise(
        paired_gap,
        cases=lambda: [([75.0, 78.5, 77.0], [74.0, 76.0, 75.5]), ([90.1, 89.0, 91.2, 90.4], [90.5, 89.2, 91.0, 91.3])],
        hint="Subtract seed by seed. All the rest uses only that list of differences, and its length.",
        mistakes={
            "Subtract the second from the first.": lambda first, second: paired_gap(second, first),
            "Divide the sum of squares by n − 1.": _with_margin_times(lambda n: (1 - 1 / n) ** 0.5),
            "The mean of n differences varies less than one does: divide by √n.": _with_margin_times(lambda n: n**0.5),
            "1.96 holds only for many seeds. Take t from SciPy.": (
                _with_margin_times(lambda n: 1.96 / stats.t.ppf(0.975, n - 1))
            ),
            "t has n − 1 degrees of freedom.": (
                _with_margin_times(lambda n: stats.t.ppf(0.975, n) / stats.t.ppf(0.975, n - 1))
            ),
        },
        is_strict=True,
    ),
    Exercise(
        recovered_share,
        cases=lambda: [(92.0, 60.0, 90.0), (80.0, 70.0, 82.0)],
        hint="Divide the points that fine-tuning won by the points that pruning lost.",
        mistakes={
            "That is in percent. Give a fraction, where 1 means everything.": lambda d, p, f: (
                100 * recovered_share(d, p, f)
            ),
            "That is the fraction of the dense accuracy, which looks better. Divide points won by points lost.": (
                lambda dense, _, fine_tuned: fine_tuned / dense
            ),
            "That is the fraction that is still missing.": lambda d, p, f: 1 - recovered_share(d, p, f),
        },
    ),
    Exercise(
        scratch_epochs,
        cases=lambda: [(80, 14, 0.73), (4, 2, 0.5)],
        hint="Call one dense epoch 1 unit of compute. An epoch of the narrow network costs flops_share units.",
        mistakes={
            "That matches the epochs. Narrow epochs are cheaper, so equal compute buys more of them.": (
                lambda dense, tuning, _: dense + tuning
            ),
            "Fine-tuning already ran on the narrow network, so its epochs need no conversion.": (
                lambda dense, tuning, share: (dense + tuning) / share
            ),
            "A cheaper network gets more epochs, not fewer: divide by flops_share.": (
                lambda dense, tuning, share: dense * share + tuning
            ),
            "Add the compute that went into fine-tuning.": lambda dense, _, share: dense / share,
        },
    ),
    Exercise(
        should_stop,
        cases=lambda: [([70], 1), ([70, 80, 79], 2), ([70, 80, 79, 78], 2), ([80, 70, 75, 78], 2), ([80, 80, 80], 2)],
        hint="Find the first position of the best accuracy, and count the checks that came after it.",
        mistakes={
            "It waits one check too long.": lambda accuracies, patience: should_stop(accuracies, patience + 1),
            "It stops one check too early.": lambda accuracies, patience: should_stop(accuracies, patience - 1),
            "A tie is no new best, or a flat curve would never stop.": _counts_ties,
            "Compare each check with the best so far, not with the check before it.": _compares_neighbours,
        },
    ),
)
