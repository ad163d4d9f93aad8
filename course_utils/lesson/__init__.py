"""A lesson's set-up, tables and scoreboards. A run's report borrows the last two."""
