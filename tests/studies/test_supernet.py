import torch

from course_kit.labs.architecture_search.solution import extract
from course_utils import load_checkpoint
from studies.supernet import subnet_logits


def test_the_subnet_that_is_trained_is_the_one_that_the_lab_extracts(shapes):
    supernet, design = load_checkpoint("supernet", "shapes").model.cpu().train(), [4, 0, 12, 8, 32, 0, 48, 0, 16]
    images, _ = next(shapes.train.batches(8))
    extracted = extract(supernet, torch.tensor(design)).train()
    torch.testing.assert_close(subnet_logits(supernet, design, images), extracted(images), atol=1e-3, rtol=1e-3)
