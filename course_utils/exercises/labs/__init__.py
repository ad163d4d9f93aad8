"""What the labs' notebooks import, apart from their checks."""
