"""The public names of `storage/sparse.py`."""

from course_utils.storage.sparse import pack, unpack

__all__ = ["pack", "unpack"]
