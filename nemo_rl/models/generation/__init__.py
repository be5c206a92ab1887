"""The sampling side. `Generation` on the driver calls an `EngineWorker` on each rank, which runs an `Engine`."""
