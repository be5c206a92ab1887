"""What is settled, fetched, refused or pointed out before a model loads."""
