"""The one exception that the course raises on purpose."""


class CourseError(Exception):
    """A problem that the user can fix. The message names the cause and the way out."""
