"""The compressor behind the command `shrink`. Start with `api.py`.

A task holds what depends on the kind of model, and a runtime what depends on the deployment. A pass offers cuts and
applies them. A search strategy uses all three, and keeps its candidates in one store of trials.
"""
