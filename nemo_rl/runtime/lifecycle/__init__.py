"""What surrounds every loop: its workers, schedule, saving, resuming, stopping and result."""
