"""The training side. `Policy` on the driver calls a `PolicyWorker` on each rank, whose `Trainer` runs a backend."""
