"""The plan, its Dask tasks and each worker's device loop."""
