"""A lesson's set-up and scoreboards. The report of `run` uses the scoreboards too."""
