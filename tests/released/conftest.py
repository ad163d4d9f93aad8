"""The handed-in notebooks here are stored files for `grade`, and no lessons for nbval to run."""

collect_ignore_glob = ["*.ipynb"]
