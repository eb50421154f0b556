"""gpuboost beside XGBoost and Falcata. `python -m benchmarks.speed --help` says what it measures."""
