"""The course's settings, and the description of this machine."""
