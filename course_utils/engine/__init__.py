"""The command `run`: its inputs, its steps, its folder and its report."""
