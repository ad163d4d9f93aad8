"""What every part of the compressor needs: errors, files, devices and progress bars."""

# Only what loads without PyTorch, so that `--help` answers at once.
from shrinker.core.errors import CourseError
from shrinker.core.files import user_path, writable_folder, write_atomically
from shrinker.core.progress import progress_bar

__all__ = ["CourseError", "progress_bar", "user_path", "writable_folder", "write_atomically"]
