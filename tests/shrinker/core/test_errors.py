import errno

import pytest
import torch

from shrinker.core.errors import CourseError, OutOfResources, resource_failures_explained


def test_real_exhausted_memory_gets_its_own_message():
    with pytest.raises(OutOfResources, match="computer ran out of memory"), resource_failures_explained():
        torch.empty(2**55)


def test_a_full_disk_is_found_behind_another_error():
    with pytest.raises(OutOfResources, match=r"disk is full, so a\.onnx"), resource_failures_explained():
        raise ValueError("cannot quantize") from OSError(errno.ENOSPC, "No space left on device", "a.onnx")


@pytest.mark.parametrize(
    "error", [CourseError("No class 'out of memory'"), OSError(errno.ENOENT, "No", "out of memory")]
)
def test_the_users_own_words_are_not_taken_for_one(error):
    with pytest.raises(type(error)) as raised, resource_failures_explained():
        raise error
    assert raised.value is error
