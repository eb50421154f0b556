"""The driver's side of training. It joins the cluster to the engine, and runs in the caller's process.

`train` and `train_forest` describe a job. The `Driver` has an `Executor` run it, here or on reserved workers,
and keeps the finished rounds in a `TrainingState`.
"""
