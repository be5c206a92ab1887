"""SkyRL's keys."""
