"""What a run would take, from its config and its models' configs alone."""
