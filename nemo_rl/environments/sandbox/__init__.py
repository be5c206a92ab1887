"""Running the code that a model has written."""
