"""The most GPU memory that a piece of code takes, for tests and benchmarks."""

from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Peak:
    in_use: int = 0  # By the CuPy arrays that this thread made, at one time.
    taken: int = 0  # From the GPU, by anyone: also cached blocks, kernels, graphs and other processes.


@contextmanager
def device_peak():
    """`taken` is sampled whenever a pool asks for a new block, so empty CuPy's pool first."""
    import cupy

    peak, sizes, free_before = Peak(), {}, cupy.cuda.runtime.memGetInfo()[0]

    class Watch(cupy.cuda.MemoryHook):
        name, in_use = "DevicePeak", 0

        def malloc_postprocess(self, mem_size, mem_ptr, pmem_id, **_):
            if mem_ptr:
                sizes[pmem_id] = mem_size
                self.in_use += mem_size
                peak.in_use = max(peak.in_use, self.in_use)

        def free_postprocess(self, pmem_id, **_):
            self.in_use -= sizes.pop(pmem_id, 0)

        def alloc_postprocess(self, **_):
            peak.taken = max(peak.taken, free_before - cupy.cuda.runtime.memGetInfo()[0])

    with Watch():
        yield peak
