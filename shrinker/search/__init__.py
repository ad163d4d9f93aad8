"""The store of trials, their evaluation, and the strategies that decide what to try next."""
