"""The programs that run a compressed file. `base.py` has the interface of a runtime."""
