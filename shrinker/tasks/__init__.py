"""The kinds of model that can be compressed. `base.py` has the interface of a task."""
