"""The result of a search, as sentences, JSON and a page."""
