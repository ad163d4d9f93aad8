"""Plumbing: from downloads, archives and users' folders to pixels. No lesson is about it."""
