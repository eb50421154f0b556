"""Prediction, in the caller's process or, for a Dask collection, in a task for each partition.

`predictor` takes the rows through `inputs` in `batches`, and then through one of the kernels: `cpu_traverse`
on the CPU, `traverse` on a GPU, `dense_trees` for shallow trees there, or `shap` for contributions,
on which `interactions` builds.
"""
