// Says where each node's rows lie in a page's list.
#include "scan.cuh"

// After partition_rows: block 0 divides each parent's segment between its children.
// The other blocks clear the children's histograms meanwhile, which saves a launch.
extern "C" __global__ void plan_spans(RowPartitioner partitioner, Tree tree, i64 depth, GradientSum* to_clear,
                                      i64 bins) {
  if (blockIdx.x) {
    const int threads = (gridDim.x - 1) * blockDim.x;
#pragma unroll 1
    for (int bin = (blockIdx.x - 1) * blockDim.x + threadIdx.x; bin < bins; bin += threads)
      to_clear[bin] = {};
    return;
  }
  const int first = tree.level_starts[depth], first_child = tree.level_starts[depth + 1];
  int total = 0;
  for (int batch = first; batch < first_child; batch += blockDim.x) {
    const int id = min(batch + (int)threadIdx.x, first_child - 1);
    const SplitCondition condition = tree.conditions[id];
    const Segment parent = partitioner.segments[id];
    int& count = partitioner.listed_count(id - first, first_child - first);
    const bool has_node = id == batch + threadIdx.x;
    const int listed = has_node ? count : 0, before = block_prefix(listed, total);
    if (!has_node || !condition.left) continue;
    const int built = !!(condition.flags & kBuildsRight);
    count = 0;
    partitioner.segments[condition.left + built] = {parent.start, listed};
    partitioner.segments[condition.left + !built] = {parent.start + listed, parent.rows - listed};
    partitioner.spans[1 + (condition.left - first_child) / 2] = {parent.start, before + listed};
  }
}

// After plan_spans, where both siblings are to be built: lists the rows of those that partitioning left out.
extern "C" __global__ void list_siblings(RowPartitioner partitioner, i64 rows, Tree tree, i64 depth) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x, thread = threadIdx.x % kWarp;
  int node = 0;
  if (row < rows && (!partitioner.sampled || partitioner.sampled[row])) {
    for (int byte = 0; byte < partitioner.position_bytes(depth); ++byte)
      node |= partitioner.position_byte(byte)[row] << 8 * byte;
  }
  const int first = tree.level_starts[depth], width = tree.level_size(depth);
  if (node < first || tree.nodes[node].parent_slot == kBuilt) node = 0;
  const u32 peers = __match_any_sync(kWholeWarp, node);
  const int leader = __ffs(peers) - 1;
  const int claimed =
      node && thread == leader ? atomicAdd(&partitioner.listed_count(node - first, width), __popc(peers)) : 0;
  const int index = __shfl_sync(kWholeWarp, claimed, leader) + __popc(peers & ((1u << thread) - 1));
  if (node) partitioner.listed_rows[partitioner.segments[node].start + index] = row;
}

// One block, after list_siblings: gives every node of the level a span.
extern "C" __global__ void plan_all_spans(RowPartitioner partitioner, Tree tree, i64 depth) {
  const int first = tree.level_starts[depth], end = tree.level_starts[depth + 1];
  int listed = 0;
  for (int batch = first; batch < end; batch += blockDim.x) {
    const int id = batch + threadIdx.x;
    const Segment local = id < end ? partitioner.segments[id] : Segment{};
    int& count = partitioner.listed_count(min(id, end - 1) - first, end - first);
    const int rows = id >= end || tree.nodes[id].parent_slot == kBuilt ? local.rows : count;
    const int before = block_prefix(rows, listed);
    if (id >= end) continue;
    count = 0;
    partitioner.spans[1 + id - first] = {local.start, before + rows};
  }
}
