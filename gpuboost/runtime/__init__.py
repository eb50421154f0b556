"""How kernels are run: CUDA compilation and launches, CPU threads, and formulas that serve both."""
