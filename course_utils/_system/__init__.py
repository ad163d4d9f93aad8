"""Plumbing that any program needs: errors, files, devices, progress. No lesson is about it."""

# Only what loads without PyTorch, so that `--help` answers at once.
from course_utils._system.errors import CourseError
from course_utils._system.files import user_path, writable_folder, write_atomically
from course_utils._system.progress import progress_bar

__all__ = ["CourseError", "progress_bar", "user_path", "writable_folder", "write_atomically"]
