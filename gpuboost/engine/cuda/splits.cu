// Finds thresholds and applies splits.
#include "loss.cuh"

constexpr int kWarpsPerBlock = 4;

// For a node that has its bounds.
__device__ void make_leaf(Node& node, Sum sum, SplitParams params, Search search) {
  const Loss loss(node, params, search.units);
  node.sum = sum;
  node.gain = 0;
  node.value = loss.is_heavy_enough(sum) ? (float)(loss.weight(sum) * *search.eta) : 0;
  node.cover = loss.cover(sum);
}

// One warp.
extern "C" __global__ void make_root(Tree tree, Lanes lanes, Search search, SplitParams params) {
  Sum own{};
  for (int bin = threadIdx.x; bin < lanes.cells(0); bin += kWarp) own = own + search.histograms[bin];
  const Sum total = warp_prefix(own);
  if (threadIdx.x != kWarp - 1) return;
  Node root{};
  root.lowest = -params.largest_step;
  root.highest = params.largest_step;
  root.parent_slot = kBuilt;
  make_leaf(root, total, params, search);
  if (isnan(search.units[0] + search.units[1])) root.value = __int_as_float(-1);
  tree.nodes[0] = root;
  tree.level_starts[1] = 1;
}

// One lane of one node, in its warp's shared memory.
struct LaneHistogram {
  // Threads walk runs of 8 cells; a gap after each spreads them over the banks.
  Sum padded[kBins + kBins / 8];

  __device__ Sum& operator[](int bin) { return padded[bin + bin / 8]; }

  __device__ void load(const NodeCells& cells, int count) {
    constexpr int kPerThread = kBins / kWarp;
    Sum loaded[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int bin = i * kWarp + threadIdx.x % kWarp;
      if (bin < count) loaded[i] = cells[bin];
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int bin = i * kWarp + threadIdx.x % kWarp;
      if (bin >= count) break;
      (*this)[bin] = loaded[i];
      if (cells.kept) cells.kept[bin] = loaded[i];
    }
    __syncwarp();
  }
};

// A warp for each numeric lane of each node. blockIdx.x is the pair; siblings share a block, and so a cache.
// A choice is the last bin that goes left. Bin 0 alone parts the missing values from all others.
extern "C" __global__ void __launch_bounds__(kWarpsPerBlock* kWarp)
    find_thresholds(Tree tree, Level level, Lanes lanes, Features features, Search search,
                    SplitParams params) {
  __shared__ LaneHistogram of_warps[kWarpsPerBlock];
  const int warp = threadIdx.x / kWarp, in_level = 2 * (level.first_pair + blockIdx.x) + warp % 2;
  const int lane = level.first_lane + blockIdx.y * (kWarpsPerBlock / 2) + warp / 2;
  if (in_level >= tree.level_size(level.depth) || lane >= level.end_lane) return;
  const int feature = lanes.feature[lane], count = lanes.cells(lane);
  const Node node = tree.nodes[tree.level_starts[level.depth] + in_level];
  const NodeCells own(node, in_level, lane, level, lanes, search);
  const bool is_allowed = features.allows(feature, in_level);
  if (lanes.first_category[lane] >= 0 || !features.in_tree[feature] || !(is_allowed || own.kept)) return;
  LaneHistogram& cells = of_warps[warp];
  cells.load(own, count);
  if (!is_allowed) return;

  const Loss loss(node, params, search.units, features.directions[feature]);
  const Sum missing = cells[kMissingBin];
  Best best;
  scan(
      count, [&](int bin) { return cells[bin]; },
      [&](int bin, Sum cell, Sum through) {
        if (cell.hessian) best.consider_both_ways(loss, through, missing, node.sum, bin);
      });
  best = best.of_warp();
  if (threadIdx.x % kWarp == 0)
    propose(best, loss, node.sum, missing.hessian, best.order / 2 + 1, 0, in_level, lane, level, search);
}

__device__ Candidate* winner_of(int in_level, Tree tree, Search search) {
  return search.winners + in_level * (tree.mask_words / kMaskWords);
}

// A thread for each node of a window, whose candidates the next window will overwrite.
extern "C" __global__ void keep_winners(Tree tree, Level level, Lanes lanes, Features features,
                                        Search search) {
  const int own = blockIdx.x * blockDim.x + threadIdx.x, in_level = 2 * level.first_pair + own;
  if (own >= 2 * level.pairs || in_level >= tree.level_size(level.depth)) return;
  const u64 rank = search.best_ranks[in_level];
  const int lane = kLaneMask - (rank & kLaneMask);
  if (rank == 0 || !level.has_lane(lane)) return;
  for (int part = 0; part == 0 || part * kPerLane < features.categories[lanes.feature[lane]]; ++part)
    winner_of(in_level, tree, search)[part] = search.candidate(level, in_level, lane)[part];
}

// Under a monotone constraint, the middle of the children's weights parts all leaves below them.
__device__ void make_children(Tree tree, int id, i64 slot, int left, const Candidate& split, int direction,
                              SplitParams params, Search search) {
  const Node node = tree.nodes[id];
  const Loss loss(node, params, search.units);
  const Sum sums[2] = {split.left, node.sum - split.left};
  const float middle = direction ? (loss.weight(sums[0]) + loss.weight(sums[1])) / 2 : 0;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int rise = direction * (2 * side - 1);
    Node child;
    child.lowest = rise > 0 ? middle : node.lowest;
    child.highest = rise < 0 ? middle : node.highest;
    child.parent = id;
    child.parent_slot = side == !!(split.flags & kBuildsRight) ? kBuilt : slot;
    make_leaf(child, sums[side], params, search);
    tree.nodes[left + side] = child;
    tree.rules[left + side] = {};
  }
}

// One block. Children are numbered in their parents' order.
extern "C" __global__ void apply_splits(Tree tree, Level level, Lanes lanes, Features features, Search search,
                                        SplitParams params, i64 most) {
  const int first = tree.level_starts[level.depth], first_child = tree.level_starts[level.depth + 1];
  int pairs = 0;
  for (int batch = first; batch < first_child; batch += blockDim.x) {
    const int id = batch + threadIdx.x;
    const u64 rank = id < first_child ? search.best_ranks[id - first] : 0;
    const int pair = block_prefix(rank != 0, pairs);
    if (id < first_child) tree.rules[id] = {};
    if (rank == 0) continue;
    search.best_ranks[id - first] = 0;
    if (pair >= most) continue;  // Only an aborted all-reduce leaves sums that lead here.

    const int lane = kLaneMask - (rank & kLaneMask), feature = lanes.feature[lane],
              left = first_child + 2 * pair;
    const Candidate* split =
        search.winners ? winner_of(id - first, tree, search) : search.candidate(level, id - first, lane);
    const int direction = split->bin > 1 ? features.directions[feature] : 0;
    make_children(tree, id, level.slot_of(tree.nodes[id], id - first), left, *split, direction, params,
                  search);
    tree.nodes[id].gain = split->gain;
    tree.rules[id] = {left, (u16)lane, (u8)split->bin, (u8)split->flags};
    for (int part = 0; part * kPerLane < features.categories[feature]; ++part)
      ((Mask*)tree.mask(id))[part] = split[part].mask;
  }
  if (threadIdx.x == 0) tree.level_starts[level.depth + 2] = first_child + 2 * min((i64)pairs, most);
}
