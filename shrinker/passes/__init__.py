"""The ways to make a model cheaper. `base.py` has the interface of a pass."""
