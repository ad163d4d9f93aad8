"""Image classification, with labels or without."""
