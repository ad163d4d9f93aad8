"""The folder of a job: which job it belongs to, and how results are written without losing the user's changes."""
