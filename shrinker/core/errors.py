"""The errors that users are meant to see, and telling a full disk or exhausted memory from bad input."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager


class CourseError(Exception):
    """A problem that the user can fix. The message names the cause and the way out."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that a notebook shows: the message alone, since a traceback would bury it."""
        return f"CourseError: {self}".splitlines()


class OutOfResources(CourseError):
    """The disk is full or the memory is exhausted. This says nothing about the model, so it is never stored."""


# Libraries written in C++ or Rust report these failures as text, in an exception of a general class.
_FULL_DISK = re.compile(
    r"No space left on device|Disk quota exceeded|not enough space on the disk|File too large"
    r"|PytorchStreamWriter failed writing|\d+ requested and \d+ written",
    re.IGNORECASE,
)
_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to|unable to) allocate (\w+ )?(memory|buffer)|not enough memory"
    r"|bad[_ ]alloc|_STATUS_ALLOC_FAILED",
    re.IGNORECASE,
)
_GPU = re.compile(r"CUDA|CUBLAS|CUDNN|MPS|HIP|XPU")
_LONGEST_CAUSE = 200  # characters


def cause_of(error: BaseException) -> str:
    """Return one line about an error from the user's own code, or from a library that was given it."""
    first_line = str(error).strip().partition("\n")[0]
    text = first_line[:_LONGEST_CAUSE].rstrip(".")
    if isinstance(error, CourseError):
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def raise_if_out_of_resources(error: BaseException) -> None:
    """Raise `OutOfResources` if `error`, or an error behind it, is a full disk or exhausted memory.

    Call this first wherever a broad `except` would blame the model or the data.
    """
    for cause in _causes(error):
        if isinstance(cause, OutOfResources):
            raise cause
        if message := _resource_message(cause):
            raise OutOfResources(message) from error


@contextmanager
def resource_failures_explained() -> Iterator[None]:
    """Turn a full disk or exhausted memory inside the block into `OutOfResources`."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_resources(error)
        raise


def raise_if_machine_failed(error: Exception) -> None:
    """Raise `error` again if it comes from the memory or the disk. It must not be stored as a fault of the model."""
    raise_if_out_of_resources(error)
    if any(isinstance(cause, OSError) and cause.errno for cause in (error, error.__cause__)):
        raise error


def tells_of_resources(message: str) -> bool:
    """Return whether an error's text is about a full disk or exhausted memory."""
    return bool(_FULL_DISK.search(message) or _NO_MEMORY.search(message) or "MemoryError" in message)


def _causes(error: BaseException | None) -> list[BaseException]:
    """Return `error` and the errors that led to it. The chain may have a cycle."""
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _resource_message(error: BaseException) -> str | None:
    """Return the message for the user if `error` is a full disk or exhausted memory, and None otherwise."""
    # Our own messages and those of OSError quote the user's names, which may hold any words.
    quotes_user = isinstance(error, CourseError) or getattr(error, "errno", None)
    text = "" if quotes_user else str(error)
    code = error.errno if isinstance(error, OSError) else None
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or _FULL_DISK.search(text):
        path = getattr(error, "filename", None)
        consequence = f", so {path} could not be written" if path else ""
        return (
            f"The disk is full{consequence}.\n"
            "Free some space, also in the temporary folder (TMPDIR), and repeat the command."
        )
    is_torch = type(error).__name__ == "OutOfMemoryError"  # by name, so that this module does not import PyTorch
    if is_torch or (_NO_MEMORY.search(text) and _GPU.search(text)):
        return "The GPU ran out of memory.\nClose what else is using it, or set COURSE_DEVICE=cpu."
    if isinstance(error, MemoryError) or code == errno.ENOMEM or _NO_MEMORY.search(text):
        return (
            "The computer ran out of memory.\n"
            "Close other programs, or use a smaller model, smaller images or less data, and repeat the command."
        )
    return None
