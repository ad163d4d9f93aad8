"""What surrounds the lessons: the command line, the checks of exercises and labs, grading, and slides."""
