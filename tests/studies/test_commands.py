"""The facts that a benchmark records of a program in a process of its own."""

import sys

import pytest

from studies.shrinking.commands import run_program


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands a process's peak on to its children")
def test_a_programs_peak_does_not_include_an_earlier_peak_of_the_benchmark():
    before = run_program(["keyword"], {}, seconds=60)
    freed = b"x" * 400_000_000
    del freed
    after = run_program(["keyword"], {}, seconds=60)
    assert after["finished"] and after["peak_bytes"] < before["peak_bytes"] + 100_000_000
