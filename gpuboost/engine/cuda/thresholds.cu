// Finds the best threshold of each numeric lane.
#include "loss.cuh"

constexpr int kWarpsPerBlock = 4;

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

// Scores splits in float32 at a fraction of the exact cost, so that only those near a lane's best need that.
// Both of its terms are positive, so it is within a few roundings. Where the loss is not so plain, all tie.
struct Estimate {
  static constexpr float kNearEnough = 1 - 0x1p-18f, kTooLight = -1;
  Sum total;
  float damping;
  i64 least_hessian;

  __device__ Estimate(const Loss& loss, Sum total) : total(total) {
    const double scale = 1 / (float)loss.hessian_unit, least = loss.params.min_child_weight * scale;
    damping = loss.params.reg_lambda * scale;
    const bool is_plain = !loss.params.is_bounded && !loss.params.reg_alpha && damping < 0x1p100f && least < 0x1p52;
    least_hessian = is_plain ? max(__double2ll_ru(least), 1ll) : 1;
    if (!is_plain) damping = __int_as_float(0x7f800000);
  }

  __device__ float of_side(Sum sum) const {
    const float gradient = sum.gradient;
    return gradient * __fdividef(gradient, sum.hessian + damping);
  }

  __device__ float operator()(Sum left) const {
    const Sum right = total - left;
    return left.hessian >= least_hessian && right.hessian >= least_hessian ? of_side(left) + of_side(right)
                                                                           : kTooLight;
  }
};

// For a whole warp, of which each thread takes a run of the bins. It leaves prefix sums in `cells`.
__device__ Best best_threshold(LaneHistogram& cells, int count, const Loss& loss, Sum total) {
  constexpr int kLongestRun = kBins / kWarp;
  const int run = (count + kWarp - 1) / kWarp, begin = threadIdx.x % kWarp * run, own = min(run, count - begin);
  const Sum missing = cells[kMissingBin];
  const Estimate estimate(loss, total);
  Sum loaded[kLongestRun], sum{};
#pragma unroll
  for (int i = 0; i < kLongestRun; ++i) {
    loaded[i] = i < own ? cells[begin + i] : Sum{};
    sum = sum + loaded[i];
  }
  __syncwarp();
  Sum through = warp_prefix(sum) - sum;
  float estimates[kLongestRun], top = 0;
#pragma unroll
  for (int i = 0; i < kLongestRun; ++i) {
    through = through + loaded[i];
    estimates[i] = Estimate::kTooLight;
    if (i >= run) continue;
    if (i < own) cells[begin + i] = through;
    float found = estimate(through);
    if (missing.hessian) found = fmaxf(found, estimate(through - missing));
    if (loaded[i].hessian) estimates[i] = found;
    top = fmaxf(top, estimates[i]);
  }
  for (int distance = kWarp / 2; distance; distance /= 2) top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, distance));
  u32 near = 0;
#pragma unroll
  for (int i = 0; i < kLongestRun; ++i) near |= (estimates[i] >= top * Estimate::kNearEnough) << i;
  Best best;
  for (; near; near &= near - 1) {
    const int bin = begin + __ffs(near) - 1;
    best.consider_both_ways(loss, cells[bin], missing, total, bin);
  }
  return best.of_warp();
}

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
  const bool has_missing = cells[kMissingBin].hessian;
  const Best best = best_threshold(cells, count, loss, node.sum);
  if (threadIdx.x % kWarp == 0)
    propose(best, loss, node.sum, has_missing, best.order / 2 + 1, 0, in_level, lane, level, search);
}
