"""Workers and the cluster that they run on. This is the only package that imports Ray."""
