"""Reading a pickle that holds NumPy arrays, without letting it run code."""

import io
import pickle
from typing import Any

import numpy as np


def load_array_pickle(content: bytes) -> Any:
    """Return the unpickled value. Python 2's pickles open too. Raise `pickle.UnpicklingError` if it holds objects."""
    return _ArraysOnlyUnpickler(io.BytesIO(content), encoding="latin1").load()


class _ArraysOnlyUnpickler(pickle.Unpickler):
    """Allows only NumPy's array constructors. An ordinary unpickler calls any function that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        reconstruct = np.empty(0).__reduce__()[0]  # its module is private, and differs between NumPy's versions
        allowed = {"_reconstruct": reconstruct, "ndarray": np.ndarray, "dtype": _dtype}
        if module.split(".")[0] == "numpy" and name in allowed:
            return allowed[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a pickle of arrays")


def _dtype(code: str, align: int = 0, copy: int = 0) -> np.dtype[Any]:
    """Build a dtype from Python 2's integer flags, which NumPy has deprecated."""
    return np.dtype(code, bool(align), bool(copy))
