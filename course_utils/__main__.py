import sys

from course_kit.cli import main

sys.exit(main())
