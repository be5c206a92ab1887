"""The sampling side: one interface and the engines behind it."""
