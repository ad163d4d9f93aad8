"""The simulated GPU catches what a real one would. `.ci/run` then runs the other tests and the notebooks on it."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or torch.mps.is_available(), reason="the real GPU is there to test on"
)

START = """
import torch
from course_utils import Recipe, measure, train
from shrinker.core.devices import default_device
from course_utils.compression import criteria, sparsity
from course_utils.data import load_data
from course_utils.models import ResNet

data, model = load_data("shapes", images=(80, 10, 10)), ResNet(8, (4, 4, 4)).to(default_device())
"""
FAULTS = {
    "model(data.test.images / 255)": "same device",
    "model.linear.weight.detach().numpy()": "to numpy",
    "data.test.labels[model.linear.bias.argsort()]": "same device",
    "torch.randperm(3, device=default_device(), generator=torch.Generator())": "generator",
    "model.linear.weight.double()": "float64",
    "torch.linalg.eigh(torch.eye(2, device=default_device()))": "not implemented",
}


def simulated(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).with_name("simulated_gpu"))}
    environment.pop("COURSE_DEVICE", None)
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_each_fault_that_is_planted_in_a_notebook_fails_its_cell(tmp_path):
    cells = [START, *FAULTS, "assert measure.predict(model, data.test).shape == (10, 10)"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in cells])
    nbformat.write(notebook, tmp_path / "planted.ipynb")
    # Without -rN, pytest repeats each report in its summary wherever the variable CI is set.
    said = simulated("-m", "pytest", "-rN", "--nbval-lax", "--nbval-current-env", tmp_path / "planted.ipynb").stdout
    assert f"{len(FAULTS)} failed, 2 passed" in said
    for report, cause in zip(said.split("Cell execution caused an exception")[1:], FAULTS.values(), strict=True):
        assert cause in report.partition("Traceback:")[2]


@pytest.mark.slow
def test_training_steps_do_not_wait_for_the_gpu_and_timings_do():
    program = """
waits = []
hold = sparsity.keep_pruned(model, sparsity.select(criteria.magnitude(ResNet(8, (4, 4, 4))), 0.5))
recipe = Recipe(epochs=1, learning_rate=0.1, batch_size=4, muon_rate=0.01, cutout=4, average_steps=3)
train(model, data, recipe, after_step=lambda *step: hold(*step) or waits.append(torch.simulated.waits))
before = torch.simulated.waits
measure.time_calls({"nothing": lambda: None}, repeats=5)
print(waits[-2] - waits[0], torch.simulated.waits - before >= 5)
"""
    done = simulated("-c", START + program)
    assert done.stdout == "0 True\n", done.stderr
