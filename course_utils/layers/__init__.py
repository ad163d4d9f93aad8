"""The layers of an int8 network that can be trained and exported."""
