// Makes a tree's nodes from the best splits.
#include "gain.cuh"

constexpr int kMaxThreads = 1024;

// For a node that has its bounds.
__device__ void make_leaf(Node& node, GradientSum sum, SplitParams params, const double* units, double eta) {
  const SplitEvaluator evaluator(node, params, units);
  node.sum = sum;
  node.gain = 0;
  const double value = evaluator.is_heavy_enough(sum) ? evaluator.weight(sum) * eta : 0;
  node.value = fmin(fmax(value, -params.max_leaf_value), params.max_leaf_value);
  node.cover = evaluator.cover(sum);
}

// One warp.
extern "C" __global__ void make_root(Tree tree, BinColumnTables bin_columns, SplitBuffers buffers,
                                     SplitParams params) {
  GradientSum local{};
  for (int bin = threadIdx.x; bin < bin_columns.bin_count(0); bin += kWarp)
    local = local + buffers.histograms[bin];
  const GradientSum total = warp_prefix(local);
  if (threadIdx.x != kWarp - 1) return;
  Node root{};
  root.lower_bound = -params.max_delta_step;
  root.upper_bound = params.max_delta_step;
  root.parent_slot = kBuilt;
  make_leaf(root, total, params, buffers.units, *buffers.eta);
  if (isnan(buffers.units[0] + buffers.units[1])) root.value = __int_as_float(-1);
  tree.nodes[0] = root;
  tree.level_starts[1] = 1;
}

__device__ Candidate* best_split_of(int in_level, Tree tree, SplitBuffers buffers) {
  return buffers.best_splits + in_level * (tree.mask_words / kMaskWords);
}

// The columns that hold a split's mask. A feature's statistics follow those, and have none.
__device__ int mask_parts(int column, BinColumnTables bin_columns, AllowedFeatures features) {
  const int categories = features.categories[bin_columns.feature[column]];
  return bin_columns.first_category[column] < 0 ? 0 : (categories + kValuesPerColumn - 1) / kValuesPerColumn;
}

// A thread for each node of a batch, whose candidates the next batch will overwrite.
extern "C" __global__ void keep_best_splits(Tree tree, Level level, BinColumnTables bin_columns,
                                            AllowedFeatures features, SplitBuffers buffers) {
  const int local = blockIdx.x * blockDim.x + threadIdx.x, in_level = 2 * level.first_pair + local;
  if (local >= 2 * level.pairs || in_level >= tree.level_size(level.depth)) return;
  const u64 split_key = buffers.best_split_keys[in_level];
  const int column = kColumnMask - (split_key & kColumnMask);
  if (split_key == 0 || !level.has_column(column)) return;
  for (int part = 0; part < max(mask_parts(column, bin_columns, features), 1); ++part)
    best_split_of(in_level, tree, buffers)[part] = buffers.candidate(level, in_level, column)[part];
}

// Under a monotone constraint, the middle of the children's weights parts all leaves below them.
__device__ void make_children(Node* children, const Node& node, int id, i64 slot, const Candidate& split,
                              int direction, SplitParams params, const double* units, double eta) {
  const SplitEvaluator evaluator(node, params, units);
  const GradientSum sums[2] = {split.left, node.sum - split.left};
  const float middle = direction ? (evaluator.weight(sums[0]) + evaluator.weight(sums[1])) / 2 : 0;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int rise = direction * (2 * side - 1);
    Node child;
    child.lower_bound = rise > 0 ? middle : node.lower_bound;
    child.upper_bound = rise < 0 ? middle : node.upper_bound;
    child.parent = id;
    child.parent_slot = side == !!(split.flags & kBuildsRight) ? kBuilt : slot;
    make_leaf(child, sums[side], params, units, eta);
    children[side] = child;
  }
}

// One block. Children are numbered in their parents' order.
// Memory latency limits this kernel, so it issues its loads early, before it knows which of them it needs.
extern "C" __global__ void __launch_bounds__(kMaxThreads)
    apply_splits(Tree tree, Level level, BinColumnTables bin_columns, AllowedFeatures features,
                 SplitBuffers buffers, SplitParams params, i64 max_pairs) {
  const int first = tree.level_starts[level.depth], first_child = tree.level_starts[level.depth + 1];
  const int max_nodes = 2 * (level.first_pair + level.pairs);
  const double units[]{buffers.units[0], buffers.units[1]}, eta = *buffers.eta;
  int pairs = 0;
#pragma unroll 1
  for (int batch = 0; batch < max_nodes; batch += blockDim.x) {
    const int in_level = min(batch + (int)threadIdx.x, max_nodes - 1), id = first + batch + threadIdx.x;
    const u64 split_key = buffers.best_split_keys[in_level];
    const bool is_split = (split_key != 0) & (id < first_child);
    const int column = is_split ? kColumnMask - (split_key & kColumnMask) : level.first_column;
    const Candidate* parts = buffers.best_splits ? best_split_of(in_level, tree, buffers)
                                                 : buffers.candidate(level, in_level, column);
    const Candidate split = *parts;
    const Node node = tree.nodes[min(id, first_child - 1)];
    const int direction = features.directions[bin_columns.feature[column]];
    const int part_count = mask_parts(column, bin_columns, features);
    const int pair = block_prefix(is_split, pairs), left = first_child + 2 * pair;
    if (id < first_child) tree.conditions[id] = {};
    if (!is_split) continue;
    buffers.best_split_keys[in_level] = 0;
    if (pair >= max_pairs) continue;  // Only an aborted all-reduce leaves sums that lead here.

    make_children(tree.nodes + left, node, id, level.slot_of(node, in_level), split,
                  split.bin > 1 ? direction : 0, params, units, eta);
    tree.conditions[left] = tree.conditions[left + 1] = {};
    tree.nodes[id].gain = split.gain;
    tree.conditions[id] = {left, (u16)column, (u8)split.bin, (u8)split.flags};
    for (int part = 0; part < part_count; ++part) ((Mask*)tree.mask(id))[part] = parts[part].mask;
  }
  if (threadIdx.x == 0) tree.level_starts[level.depth + 2] = first_child + 2 * min((i64)pairs, max_pairs);
}
