// Finds the best threshold of each numeric column.
#include "gain.cuh"

constexpr int kWarpsPerBlock = 4;
constexpr int kFewBins = 8;

// Loads a bin that will not be read again, which lets the caches keep the others.
__device__ GradientSum load_streaming(const GradientSum* bin) {
  const longlong2 sums = __ldcs((const longlong2*)bin);
  return {sums.x, sums.y};
}

// One column of one node, in its warp's shared memory.
struct ColumnHistogram {
  // Threads walk runs of 8 bins; a gap after each spreads them over the banks.
  GradientSum padded[kBins + kBins / 8];

  __device__ GradientSum& operator[](int bin) { return padded[bin + bin / 8]; }

  // Every load is on its way before the first is waited for.
  __device__ void load(const NodeHistogram& hist, int count) {
    constexpr int kPerThread = kBins / kWarp;
    const int first = threadIdx.x % kWarp;
    GradientSum built[kPerThread]{}, parent[kPerThread]{};
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (first + i * kWarp < count) built[i] = hist.built[first + i * kWarp];
      if (first + i * kWarp < (hist.parent ? count : 0))
        parent[i] = load_streaming(hist.parent + first + i * kWarp);
    }
    if (hist.parent) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) built[i] = parent[i] - built[i];
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      (*this)[first + i * kWarp] = built[i];
      if (first + i * kWarp < (hist.kept ? count : 0)) hist.kept[first + i * kWarp] = built[i];
    }
    __syncwarp();
  }
};

// Scores splits in float32 at a fraction of the exact cost, so that only those near a column's best need
// that. Both of its terms are positive, so it is within a few roundings. Where the loss is not so plain, all
// tie.
struct Estimate {
  static constexpr float kNearEnough = 1 - 0x1p-18f, kTooLight = -1;
  GradientSum total;
  float damping;
  i64 min_hessian;
  // The estimate to beat: that of the best split that other columns have offered so far, or of not splitting.
  float rival;

  __device__ Estimate(const SplitEvaluator& evaluator, GradientSum total, u64 rival_key) : total(total) {
    const double scale = 1 / (float)evaluator.hessian_unit,
                 min_weight = evaluator.params.min_child_weight * scale;
    damping = evaluator.params.reg_lambda * scale;
    const bool is_plain = !evaluator.params.is_bounded && !evaluator.params.reg_alpha &&
                          !evaluator.params.count_bits && damping < 0x1p100f && min_weight < 0x1p52;
    min_hessian = is_plain ? max(__double2ll_ru(min_weight), 1ll) : 1;
    if (!is_plain) damping = __int_as_float(0x7f800000);
    const double gradient_scale = 1 / (float)evaluator.gradient_unit;
    const float rival_gain =
        __longlong_as_double(rival_key) * evaluator.hessian_unit * gradient_scale * gradient_scale;
    rival = is_plain ? rival_gain + of_side(total) : 0;
  }

  __device__ float of_side(GradientSum sum) const {
    const float gradient = sum.gradient;
    float inverse;  // Within one rounding, and 0 for infinity.
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(sum.hessian + damping));
    return gradient * (gradient * inverse);
  }

  __device__ float operator()(GradientSum left) const {
    const GradientSum right = total - left;
    const float both = of_side(left) + of_side(right);
    return (left.hessian >= min_hessian) & (right.hessian >= min_hessian) ? both : kTooLight;
  }
};

// For a whole warp, of which each thread takes a run of the bins. It leaves prefix sums in `hist`.
// Splits that are clearly worse than the rival are not scored, so there may be no best split.
__device__ BestSplit best_threshold(ColumnHistogram& hist, const SplitEvaluator& evaluator,
                                    const Estimate& estimate) {
  constexpr int kRun = kBins / kWarp;
  GradientSum* local = &hist[threadIdx.x % kWarp * kRun];
  const GradientSum missing = hist[kMissingBin];
  GradientSum loaded[kRun], sum{};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    loaded[i] = local[i];
    sum = sum + loaded[i];
  }
  __syncwarp();
  GradientSum through = warp_prefix(sum) - sum;
  float estimates[kRun], top = estimate.rival;
  u32 near = 0;  // At first, the bins that hold any rows.
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    local[i] = through = through + loaded[i];
    estimates[i] = estimate(through);
    near |= (loaded[i].hessian != 0) << i;
  }
  if (missing.hessian) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) estimates[i] = fmaxf(estimates[i], estimate(local[i] - missing));
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) top = fmaxf(top, near >> i & 1 ? estimates[i] : 0);
  for (int distance = kWarp / 2; distance; distance /= 2)
    top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, distance));
#pragma unroll
  for (int i = 0; i < kRun; ++i) near &= ~((estimates[i] < top * Estimate::kNearEnough) << i);
  BestSplit best;
  if (!__any_sync(kWholeWarp, near)) return best;
  for (; near; near &= near - 1) {
    const int i = __ffs(near) - 1;
    best.consider_both_ways(evaluator, local[i], missing, estimate.total, threadIdx.x % kWarp * kRun + i);
  }
  return best.of_warp();
}

// Of a column with few bins, for one thread.
__device__ BestSplit best_of_few_thresholds(const NodeHistogram& hist, int count, GradientSum missing,
                                            const SplitEvaluator& evaluator, GradientSum total,
                                            bool is_allowed) {
  GradientSum next = missing, through{};
  BestSplit best;
#pragma unroll 1
  for (int bin = 0; bin < count; ++bin) {
    const GradientSum own = next;
    if (bin + 1 < count) next = hist[bin + 1];
    if (hist.kept) hist.kept[bin] = own;
    through = through + own;
    if (is_allowed && own.hessian) best.consider_both_ways(evaluator, through, missing, total, bin);
  }
  return best;
}

// A whole warp searches a column of many bins, or one thread a column of few. Returns the split key, or 0.
// A choice is the last bin that goes left. Bin 0 alone parts the missing values from all others.
template <bool kByWarp>
__device__ u64 evaluate_column(int wanted_column, int in_level, const Tree& tree, const Level& level,
                               const BinColumnTables& bin_columns, const AllowedFeatures& features,
                               const SplitBuffers& buffers, const SplitParams& params) {
  // On a small level the time goes to waiting for loads, so none waits for a reason to leave.
  const int column = level.has_column(wanted_column) ? wanted_column : level.first_column;
  const int nodes = tree.level_size(level.depth);
  const int feature = bin_columns.feature[column], count = bin_columns.bin_count(column);
  const Node node = tree.nodes[tree.level_starts[level.depth] + min(in_level, nodes - 1)];
  const NodeHistogram local(node, in_level, column, level, bin_columns, buffers);
  const SplitEvaluator evaluator(node, params, buffers.units, features.directions[feature]);
  const bool is_allowed = features.allows(feature, in_level);
  const bool is_searched = (in_level < nodes) & (column == wanted_column) & ((count > kFewBins) == kByWarp) &
                           (bin_columns.first_category[column] < 0) & (features.in_tree[feature] != 0) &
                           (is_allowed | (local.kept != nullptr));
  BestSplit best;
  bool has_missing;
  if constexpr (kByWarp) {
    __shared__ ColumnHistogram of_warps[kWarpsPerBlock];
    const Estimate estimate(evaluator, node.sum, *(volatile u64*)(buffers.best_split_keys + in_level));
    asm volatile("" ::"r"(count), "l"(local.built), "f"(estimate.rival));
    if (!is_searched) return 0;
    ColumnHistogram& hist = of_warps[threadIdx.x / kWarp];
    hist.load(local, count);
    if (!is_allowed) return 0;
    has_missing = hist[kMissingBin].hessian;
    best = best_threshold(hist, evaluator, estimate);
    if (threadIdx.x % kWarp || best.score == no_score()) return 0;
  } else {
    if (!is_searched) return 0;
    const GradientSum missing = local[kMissingBin];
    has_missing = missing.hessian;
    best = best_of_few_thresholds(local, count, missing, evaluator, node.sum, is_allowed);
  }
  return write_candidate(best, evaluator, node.sum, has_missing, best.order / 2 + 1, 0, in_level, column,
                         level, buffers);
}

// In both kernels blockIdx.x is the pair, so that siblings share a block, and so a cache.
__device__ int node_in_level(const Level& level) {
  return 2 * (level.first_pair + blockIdx.x) + threadIdx.x / kWarp % 2;
}
__device__ int place_of_warp() { return blockIdx.y * (kWarpsPerBlock / 2) + threadIdx.x / kWarp / 2; }

// A warp for each node and `listed` column, or for each of the batch's columns if that is null.
extern "C" __global__ void __launch_bounds__(kWarpsPerBlock* kWarp, 5)
    evaluate_many_bins(Tree tree, Level level, BinColumnTables bin_columns, AllowedFeatures features,
                       SplitBuffers buffers, SplitParams params, const int* listed) {
  const int in_level = node_in_level(level), place = place_of_warp();
  int column = level.first_column + place;
  if (listed) column = place < bin_columns.many_bin_count ? listed[place] : kNoColumn;
  const u64 split_key =
      evaluate_column<true>(column, in_level, tree, level, bin_columns, features, buffers, params);
  offer_split(split_key, in_level, buffers);
}

// A thread for each node and each of the batch's columns.
extern "C" __global__ void __launch_bounds__(kWarpsPerBlock* kWarp)
    evaluate_few_bins(Tree tree, Level level, BinColumnTables bin_columns, AllowedFeatures features,
                      SplitBuffers buffers, SplitParams params) {
  const int in_level = node_in_level(level),
            column = level.first_column + place_of_warp() * kWarp + threadIdx.x % kWarp;
  u64 split_key =
      evaluate_column<false>(column, in_level, tree, level, bin_columns, features, buffers, params);
  for (int distance = kWarp / 2; distance; distance /= 2)
    split_key = max(split_key, __shfl_xor_sync(kWholeWarp, split_key, distance));
  if (threadIdx.x % kWarp == 0) offer_split(split_key, in_level, buffers);
}
