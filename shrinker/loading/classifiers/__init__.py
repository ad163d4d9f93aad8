"""From a name, a file or a module to an image classifier that has been checked."""
