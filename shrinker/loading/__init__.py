"""Reading and checking the models and the data that users bring."""
