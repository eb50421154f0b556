// Partitions the rows of dense pages by their feature groups.
#include "structs.cuh"

using Bins = FeatureGroups;
constexpr int kPartitionBlocks = 4;
#include "partition.cuh"
