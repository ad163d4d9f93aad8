"""Plumbing that any program needs: errors, files, devices, progress. No lesson is about it."""
