"""What opens in a browser: the trial page of a run, slides, and the scripts that they and the site need."""
