"""Workers and where they run. The only package that imports Ray."""
