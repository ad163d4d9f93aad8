"""Lets the handed-in lessons of release 1 keep their marks.

Release 2 added one exercise to each of those lessons. An exercise that a notebook lacks is reported as absent, and
counts against it. That would lower the marks of a notebook that never had the exercise.
"""

import re
from collections.abc import Sequence

_ADDED_IN_RELEASE_2 = frozenset(
    {
        "global_masks",
        "newton_schulz",
        "smallest_tolerance",
        "paired_gap",
        "least_error_amax",
        "convolve_in_bits",
        "whole_loss",
        "pareto_front",
        "plan_cuts",
        "to_csr",
        "cut_deeper",
        "share_out",
        "greedy_ranks",
        "searched_blocks",
        "round_with_zero_point",
    }
)
_RELEASE_1_IMPORT = re.compile(r"^from course_utils\.exercises import check, hint, solution\b(?!,)", re.MULTILINE)


def exercises_added_since(cells: Sequence[str]) -> frozenset[str]:
    """Return the exercises that were added to the course after the release of this notebook.

    A notebook records no release. But only those of release 1 have this import, and deleting cells cannot produce it.
    """
    code = "\n".join(cells)
    is_release_1 = _RELEASE_1_IMPORT.search(code) and "yours_or_ours" not in code
    return _ADDED_IN_RELEASE_2 if is_release_1 else frozenset()
