"""The command `run`: its inputs, its resumable stages and its report."""
