// Finds and applies splits. cpu/splits.py does the same float64 operations in the same order, and breaks
// ties in the same way.
#include "scan.cuh"

constexpr int kWarpsPerBlock = 4;
constexpr double kGainNoise = 0x1p-40;

// The regularised loss of a leaf.
struct Loss {
  SplitParams params;
  double gradient_unit, hessian_unit;

  __device__ Loss(SplitParams params, const double* units)
      : params(params), gradient_unit(units[0]), hessian_unit(units[1]) {}

  __device__ double cover(Sum sum) const { return sum.hessian * hessian_unit; }
  __device__ bool is_heavy_enough(Sum sum) const {
    return sum.hessian > 0 && cover(sum) >= params.min_child_weight;
  }

  __device__ double shrunk_gradient(Sum sum) const {
    const double gradient = sum.gradient * gradient_unit;
    return copysign(fmax(fabs(gradient) - params.reg_alpha, 0.0), gradient);
  }

  __device__ double weight(Sum sum) const { return -shrunk_gradient(sum) / (cover(sum) + params.reg_lambda); }
  __device__ double score(Sum sum) const { return -weight(sum) * shrunk_gradient(sum); }

  // The sum of both scores, with one division.
  __device__ double score(Sum left, Sum right) const {
    const double gl = shrunk_gradient(left), hl = cover(left) + params.reg_lambda;
    const double gr = shrunk_gradient(right), hr = cover(right) + params.reg_lambda;
    return (gl * gl * hr + gr * gr * hl) / (hl * hr);
  }

  __device__ Node leaf(Sum sum, int slot) const {
    return {sum, 0, is_heavy_enough(sum) ? (float)(weight(sum) * params.eta) : 0, (float)cover(sum), slot};
  }
};

// The best split that a thread has seen. Of equal scores the lower `order` wins; its last bit is set if
// missing values go right.
struct Best {
  double score = 0;
  int order = 0;
  Sum left{};

  __device__ void consider(const Loss& loss, Sum new_left, Sum total, int new_order) {
    const Sum right = total - new_left;
    if (!loss.is_heavy_enough(new_left) || !loss.is_heavy_enough(right)) return;
    const double new_score = loss.score(new_left, right);
    if (new_score > score || (new_score == score && new_order < order))
      *this = {new_score, new_order, new_left};
  }

  __device__ void consider_both_ways(const Loss& loss, Sum left_with_missing, Sum missing, Sum total,
                                     int choice) {
    consider(loss, left_with_missing, total, 2 * choice);
    if (missing.hessian) consider(loss, left_with_missing - missing, total, 2 * choice + 1);
  }

  __device__ Best of_warp() const {
    double top = score;
    for (int distance = kWarp / 2; distance; distance /= 2)
      top = fmax(top, __shfl_xor_sync(kWholeWarp, top, distance));
    int first = score == top ? order * kWarp + threadIdx.x % kWarp : 0x7fffffff;
    for (int distance = kWarp / 2; distance; distance /= 2)
      first = min(first, __shfl_xor_sync(kWholeWarp, first, distance));
    return {top,
            first / kWarp,
            {__shfl_sync(kWholeWarp, left.gradient, first % kWarp),
             __shfl_sync(kWholeWarp, left.hessian, first % kWarp)}};
  }
};

// One lane of one node, in its warp's shared memory.
struct LaneHistogram {
  Sum padded[kBins +
             kBins / 8];  // Threads walk runs of 8 cells; a gap after each spreads them over the banks.
  float keys[kBins];
  u8 sorted_bins[kBins];
  Mask mask;

  __device__ Sum& operator[](int bin) { return padded[bin + bin / 8]; }
};

// Calls visit(item, cell, sum of the cells up to and with it). Each thread takes a run of the items.
template <class CellOf, class Visit>
__device__ void scan(int items, CellOf cell_of, Visit visit) {
  const int run = (items + kWarp - 1) / kWarp, begin = threadIdx.x % kWarp * run,
            end = min(begin + run, items);
  Sum own{};
  for (int item = begin; item < end; ++item) own = own + cell_of(item);
  Sum through = warp_prefix(own) - own;
  for (int item = begin; item < end; ++item) {
    const Sum cell = cell_of(item);
    through = through + cell;
    visit(item, cell, through);
  }
}

// A choice is the last bin that goes left. Bin 0 alone parts the missing values from all others.
__device__ Best best_threshold(LaneHistogram& cells, int count, Sum total, const Loss& loss) {
  const Sum missing = cells[kMissingBin];
  Best best;
  scan(
      count, [&](int bin) { return cells[bin]; },
      [&](int bin, Sum cell, Sum through) {
        if (cell.hessian) best.consider_both_ways(loss, through, missing, total, bin);
      });
  return best.of_warp();
}

// Orders the categories that occur by their leaf weight, and returns how many there are.
__device__ int sort_categories(LaneHistogram& cells, int count, const Loss& loss) {
  const int first = kFirstCategoryBin + threadIdx.x % kWarp;
  const float absent = __int_as_float(-1);  // NaN: neither below nor equal to any key.
  int present = 0;
  for (int bin = first; bin < count; bin += kWarp) {
    cells.keys[bin] = cells[bin].hessian ? (float)loss.weight(cells[bin]) : absent;
  }
  __syncwarp();
  for (int bin = first; bin < count; bin += kWarp) {
    const float key = cells.keys[bin];
    if (key != key) continue;
    int place = 0;
    for (int other = kFirstCategoryBin; other < count; ++other) {
      place += cells.keys[other] < key || (cells.keys[other] == key && other < bin);
    }
    cells.sorted_bins[place] = bin;
    ++present;
  }
  __syncwarp();
  return __shfl_sync(kWholeWarp, warp_prefix(present), kWarp - 1);
}

// The categories that go right are some from either end of the order. A choice is twice their number,
// plus 1 for the far end. Leaves the best choice in `cells.mask`.
__device__ Best best_categories(LaneHistogram& cells, int count, Sum total, const Loss& loss) {
  const int present = sort_categories(cells, count, loss);
  const Sum missing = cells[kMissingBin], not_categories = missing + cells[1];
  const int most = loss.params.max_cat_threshold;
  Best best;
  scan(
      present, [&](int place) { return cells[cells.sorted_bins[place]]; },
      [&](int place, Sum cell, Sum through) {
        const int near = place + 1, far = present - place;
        if (near <= most) best.consider_both_ways(loss, total - through, missing, total, 2 * near);
        if (far <= most)
          best.consider_both_ways(loss, not_categories + through - cell, missing, total, 2 * far + 1);
      });
  best = best.of_warp();

  const int thread = threadIdx.x % kWarp, chosen = best.order / 4,
            begin = best.order & 2 ? present - chosen : 0;
  if (thread < kMaskWords) cells.mask.words[thread] = 0;
  __syncwarp();
  for (int place = begin + thread; place < begin + chosen; place += kWarp) {
    atomicOr(cells.mask.words + cells.sorted_bins[place] / 32, 1u << cells.sorted_bins[place] % 32);
  }
  __syncwarp();
  return best;
}

// Reads a lane's cells. If `sibling` is not `own`, `own` still holds the parent's, and is put right.
__device__ void load(LaneHistogram& cells, int count, Sum* own, const Sum* sibling) {
  constexpr int kPerThread = kBins / kWarp;
  Sum loaded[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int bin = i * kWarp + threadIdx.x % kWarp;
    if (bin < count) loaded[i] = own == sibling ? own[bin] : own[bin] - sibling[bin];
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int bin = i * kWarp + threadIdx.x % kWarp;
    if (bin >= count) break;
    cells[bin] = loaded[i];
    if (own != sibling) own[bin] = loaded[i];
  }
  __syncwarp();
}

__device__ Sum total_of(LaneHistogram& cells, int count) {
  Sum own{};
  for (int bin = threadIdx.x % kWarp; bin < count; bin += kWarp) own = own + cells[bin];
  own = warp_prefix(own);
  return {__shfl_sync(kWholeWarp, own.gradient, kWarp - 1), __shfl_sync(kWholeWarp, own.hessian, kWarp - 1)};
}

// A warp for each lane of each node. blockIdx.x is the pair; siblings share a block, and so a cache.
extern "C" __global__ void __launch_bounds__(kWarpsPerBlock* kWarp)
    find_splits(Tree tree, Level level, Lanes lanes, Search search, SplitParams params) {
  __shared__ LaneHistogram of_warps[kWarpsPerBlock];
  const int warp = threadIdx.x / kWarp, in_level = 2 * blockIdx.x + warp % 2;
  const int lane = blockIdx.y * (kWarpsPerBlock / 2) + warp / 2;
  if (in_level >= tree.level_size(level.depth) || lane >= lanes.count) return;

  const Loss loss(params, search.units);
  Node& node = tree.nodes[tree.level_starts[level.depth] + in_level];
  LaneHistogram& cells = of_warps[warp];
  const int count = lanes.cells(lane);
  Sum* first = search.histograms + lanes.first_cell[lane];
  load(cells, count, lanes.histogram(first, level.depth ? node.slot : 0),
       lanes.histogram(first, level.first_slot + blockIdx.x));
  const Sum total = level.depth ? node.sum : total_of(cells, count);
  const bool writes = threadIdx.x % kWarp == 0;
  if (writes && level.depth == 0 && lane == 0) node = loss.leaf(total, 0);

  const bool is_categorical = lanes.first_category[lane] >= 0;
  const Best best =
      is_categorical ? best_categories(cells, count, total, loss) : best_threshold(cells, count, total, loss);
  if (!writes || best.score == 0) return;
  const double unsplit = loss.score(total), gain = best.score - unsplit;
  if (!(gain > unsplit * kGainNoise && gain >= params.gamma)) return;

  // Where training saw no missing value, one goes with the greater weight.
  const bool left_is_heavier = 2 * best.left.hessian >= total.hessian;
  const bool missing_left = cells[kMissingBin].hessian ? best.order % 2 == 0 : left_is_heavier;
  Candidate& candidate = search.candidates[in_level * lanes.count + lane];
  candidate.left = best.left;
  candidate.gain = gain;
  candidate.bin = is_categorical ? 0 : best.order / 2 + 1;
  candidate.flags =
      missing_left * kMissingLeft + is_categorical * kCategorical + left_is_heavier * kBuildsRight;
  if (is_categorical) candidate.mask = cells.mask;
  atomicMax(search.best_ranks + in_level, (__double_as_longlong(gain) | kLaneMask) - lane);
}

// One block. Children are numbered in their parents' order.
extern "C" __global__ void apply_splits(Tree tree, Level level, Lanes lanes, Search search,
                                        SplitParams params) {
  const Loss loss(params, search.units);
  const int first = tree.level_starts[level.depth], first_child = tree.level_starts[level.depth + 1];
  int pairs = 0;
  for (int batch = first; batch < first_child; batch += blockDim.x) {
    const int id = batch + threadIdx.x;
    const u64 rank = id < first_child ? search.best_ranks[id - first] : 0;
    const int pair = block_prefix(rank != 0, pairs);
    if (id < first_child) tree.rules[id] = {};
    if (rank == 0) continue;
    search.best_ranks[id - first] = 0;
    if (pair >= level.next_pairs) continue;  // Only an aborted all-reduce leaves sums that lead here.

    const int lane = kLaneMask - (rank & kLaneMask), left = first_child + 2 * pair;
    const Candidate& split = search.candidates[(id - first) * lanes.count + lane];
    Node& node = tree.nodes[id];
    node.gain = split.gain;
    tree.rules[id] = {left, (u16)lane, (u8)split.bin, (u8)split.flags};
    if (split.flags & kCategorical) tree.masks[id] = split.mask;
    const int new_slot = level.next_first_slot + pair;
    const bool builds_right = split.flags & kBuildsRight;
    tree.nodes[left] = loss.leaf(split.left, builds_right ? node.slot : new_slot);
    tree.nodes[left + 1] = loss.leaf(node.sum - split.left, builds_right ? new_slot : node.slot);
    tree.rules[left] = tree.rules[left + 1] = {};
  }
  if (threadIdx.x == 0)
    tree.level_starts[level.depth + 2] = first_child + 2 * min((i64)pairs, level.next_pairs);
}
