"""verl's keys, scorers and classes."""
