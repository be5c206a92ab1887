"""Everything that is decided, downloaded or checked before a model loads. Start at `make_plan` in planning.py."""
