// Partitions the rows of dense pages that have a column-major copy.
#include "structs.cuh"

struct Bins : FeatureGroups {
  __device__ int load(i64 row, u32 column) const { return __ldg(data + row + (u64)column * (u32)rows); }
};
constexpr int kPartitionBlocks = 5;
#include "partition.cuh"
