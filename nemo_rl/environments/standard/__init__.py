"""The environments that come with the library."""
