"""`python -m course_utils` is the command `compression-course`."""

import sys

from course_kit.cli import main

sys.exit(main())
