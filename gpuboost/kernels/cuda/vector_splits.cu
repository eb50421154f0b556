// Finds the splits of a tree with vector leaves, by the sum of the gains of a gradient sketch's outputs.
//
// A column's bins are put in an order, and each position in it is a split: in a numeric column the bins up to
// it go left, and in a categorical one they go right. No order of categories is best for all outputs, so they
// are sorted by the leaf weights of the output in which they differ most, rising and then falling. A set
// stays within one column of its feature.
#include "gain.cuh"

// See kernels/vector_structs.py.
struct SketchHistograms {
  GradientSum* sums;
  i64 outputs, capacity, first, first_parent;
  const double* units;
};

// One column of a node's histograms. That of a node that was not built is its parent's less its sibling's.
struct VectorColumn {
  SketchHistograms sketch;
  i64 built, parent, kept;  // Places in the sketch's sums; the last two may be kNowhere.
  int bins;
  static constexpr i64 kNowhere = -1;

  __device__ VectorColumn(const Node& node, int in_level, int column, Level level,
                          BinColumnTables bin_columns, SketchHistograms sketch)
      : sketch(sketch), bins(bin_columns.bin_count(column)) {
    const i64 first = bin_columns.first_bin[column] - level.first_bin;
    const bool is_built = level.is_built(node);
    built = sketch.first + level.built_slot(in_level) * level.total_bins + first;
    parent = is_built ? kNowhere : sketch.first_parent + node.parent_slot * level.total_bins + first;
    kept = is_built || !level.keep_histograms
               ? kNowhere
               : sketch.first + level.slot_of(node, in_level) * level.total_bins + first;
  }

  __device__ GradientSum at(int output, int bin) const {
    const GradientSum* sums = sketch.sums + output * sketch.capacity + bin;
    return bin >= bins ? GradientSum{} : parent == kNowhere ? sums[built] : sums[parent] - sums[built];
  }

  // Leaves the bin for the next level, and returns whether it holds any rows.
  __device__ bool keep(int bin) const {
    i64 hessians = 0;
    for (int output = 0; output < sketch.outputs && bin < bins; ++output) {
      const GradientSum sum = at(output, bin);
      if (kept != kNowhere) sketch.sums[output * sketch.capacity + kept + bin] = sum;
      hessians |= sum.hessian;
    }
    return hessians;
  }
};

__device__ SplitEvaluator evaluator_of(int output, const Node& node, SplitParams params,
                                       const double* units) {
  if (output) params.count_bits = 0;
  return SplitEvaluator(node, params, units + 2 * output);
}

__device__ double score_of(const SplitEvaluator& evaluator, GradientSum sum) {
  return evaluator.hessian(sum) > 0 ? evaluator.score(sum) : 0;
}

// Returns the sum over this thread and those before it, and sets `total` to that of the block.
__device__ GradientSum block_sums(GradientSum value, GradientSum& total) {
  __shared__ GradientSum warp_totals[kBins / kWarp];
  GradientSum through = warp_prefix(value);
  if (threadIdx.x % kWarp == kWarp - 1) warp_totals[threadIdx.x / kWarp] = through;
  __syncthreads();
  total = {};
  for (int warp = 0; warp < kBins / kWarp; ++warp) {
    if (warp < threadIdx.x / kWarp) through = through + warp_totals[warp];
    total = total + warp_totals[warp];
  }
  __syncthreads();
  return through;
}

// Returns the bin at this thread's position, when those that are listed come first, by their keys.
__device__ int bin_in_order(bool is_listed, double key) {
  __shared__ double keys[kBins];
  __shared__ int order[kBins];
  const double own = keys[threadIdx.x] = is_listed && !isnan(key) ? key : -no_score();
  __syncthreads();
  int position = 0;
  for (int bin = 0; bin < kBins; ++bin)
    position += keys[bin] < own || (keys[bin] == own && bin < threadIdx.x);
  order[position] = threadIdx.x;
  __syncthreads();
  return order[threadIdx.x];
}

// Returns whether this is the first thread that has the highest score.
__device__ bool is_best_of_block(double score) {
  __shared__ double scores[kBins / kWarp];
  __shared__ int threads[kBins / kWarp];
  const BestSplit of_warp = BestSplit{score, (int)threadIdx.x}.of_warp();
  __syncthreads();
  if (threadIdx.x % kWarp == 0)
    scores[threadIdx.x / kWarp] = of_warp.score, threads[threadIdx.x / kWarp] = of_warp.order;
  __syncthreads();
  int best = 0;
  for (int warp = 1; warp < kBins / kWarp; ++warp) best = scores[warp] > scores[best] ? warp : best;
  return threads[best] == threadIdx.x;
}

// Returns the output, among the first kBins, that would gain most if each category had a leaf of its own.
__device__ int leading_output(const VectorColumn& hist, const Node& node, SplitParams params) {
  __shared__ int leading;
  double spread = no_score();
  if (threadIdx.x < hist.sketch.outputs) {
    const SplitEvaluator evaluator = evaluator_of(threadIdx.x, node, params, hist.sketch.units);
    GradientSum total{};
    spread = 0;
    for (int bin = kFirstCategoryBin; bin < hist.bins; ++bin) {
      const GradientSum sum = hist.at(threadIdx.x, bin);
      spread += score_of(evaluator, sum);
      total = total + sum;
    }
    spread = fmax(spread - score_of(evaluator, total), 0.0);  // Never NaN.
  }
  if (is_best_of_block(spread)) leading = threadIdx.x;
  __syncthreads();
  return leading;
}

// One thread's split. Its score and its gain are those of the better side for missing values.
struct Choice {
  double score, gain;
  int flags;
};

// For a whole block. `bin` is the one at this thread's position, and all bins are at some position.
// The `penalty` is what the split would gain by chance.
__device__ Choice evaluate_position(const VectorColumn& hist, int bin, bool has_missing, bool is_categorical,
                                    bool is_one_hot, double penalty, const Node& node, SplitParams params) {
  double scores[2] = {}, covers[2][2] = {}, unsplit = 0;
  bool has_rows[2] = {};
  for (int output = 0; output < hist.sketch.outputs; ++output) {
    const SplitEvaluator evaluator = evaluator_of(output, node, params, hist.sketch.units);
    const GradientSum own = hist.at(output, bin), missing = hist.at(output, kMissingBin);
    GradientSum total;
    const GradientSum through = block_sums(own, total);
    GradientSum left = is_categorical ? total - (is_one_hot ? own : through) : through;
    unsplit += score_of(evaluator, total);
#pragma unroll
    for (int missing_side = 0; missing_side < 2; ++missing_side, left = left - missing) {
      if (missing_side && !has_missing) continue;
      const GradientSum right = total - left;
      if (!output)
        has_rows[missing_side] = evaluator.has_enough_rows(left) && evaluator.has_enough_rows(right);
      scores[missing_side] += score_of(evaluator, left) + score_of(evaluator, right);
      covers[missing_side][0] += evaluator.cover(left);
      covers[missing_side][1] += evaluator.cover(right);
    }
  }
  Choice best{no_score(), 0, 0};
#pragma unroll
  for (int missing_side = 0; missing_side < 2; ++missing_side) {
    scores[missing_side] -= penalty;
    const double lighter = fmin(covers[missing_side][0], covers[missing_side][1]),
                 gain = scores[missing_side] - unsplit;
    if (!(has_rows[missing_side] && lighter > 0 && lighter >= params.min_child_weight &&
          scores[missing_side] > best.score))
      continue;
    const bool left_is_heavier = covers[missing_side][0] >= covers[missing_side][1];
    const bool missing_left = has_missing ? missing_side == 0 : left_is_heavier;
    best = {scores[missing_side], gain > fabs(unsplit) * kGainNoise && gain >= params.gamma ? gain : 0,
            is_categorical * kCategorical + missing_left * kMissingLeft + left_is_heavier * kBuildsRight};
  }
  return best;
}

// A block for each column of each node, with a thread for each bin. The first column of a categorical feature
// does the work of all. blockIdx.x is the node.
extern "C" __global__ void __launch_bounds__(kBins)
    evaluate_vector_splits(Tree tree, Level level, BinColumnTables bin_columns, AllowedFeatures features,
                           SplitBuffers buffers, SplitParams params, SketchHistograms sketch) {
  __shared__ double best_gain;
  __shared__ int best_position;
  const int in_level = 2 * level.first_pair + blockIdx.x, column = level.first_column + blockIdx.y;
  const int feature = bin_columns.feature[column], first_category = bin_columns.first_category[column];
  const int categories = first_category < 0 ? 0 : features.categories[feature];
  if (in_level >= tree.level_size(level.depth) || !features.in_tree[feature] || first_category > 0) return;
  const Node node = tree.nodes[tree.level_starts[level.depth] + in_level];
  Candidate* const candidates = buffers.candidate(level, in_level, column);
  const bool is_one_hot = categories && categories < params.max_cat_to_onehot;
  const bool has_sets = categories && !is_one_hot;
  const int parts = max((categories + kValuesPerColumn - 1) / kValuesPerColumn, 1);
  const int orders = !features.allows(feature, in_level) ? 0 : has_sets ? 2 : 1;
  if (threadIdx.x == 0) best_gain = 0;

  for (int part = 0; part < parts; ++part) {
    const VectorColumn hist(node, in_level, column + part, level, bin_columns, sketch);
    const bool has_rows = hist.keep(threadIdx.x);
    const bool is_listed = has_rows && (!categories || threadIdx.x >= kFirstCategoryBin);
    const bool has_missing = __syncthreads_or(has_rows && threadIdx.x == kMissingBin);
    const int listed = __syncthreads_count(is_listed);
    const int leading = has_sets && orders ? leading_output(hist, node, params) : 0;
    const double noise = categories > params.max_plain_categories ? buffers.noise[leading] : 0;
    for (int number = 0; number < orders; ++number) {
      int bin = threadIdx.x;
      bool is_split = is_listed;
      if (categories) {
        const SplitEvaluator evaluator = evaluator_of(leading, node, params, sketch.units);
        const GradientSum sum = hist.at(leading, threadIdx.x);
        const double weight = evaluator.hessian(sum) ? evaluator.free_weight(sum) : 0;
        bin = bin_in_order(is_listed, number ? -weight : weight);
        is_split = threadIdx.x < listed && (is_one_hot || threadIdx.x < params.max_cat_threshold);
      }
      const double penalty = noise && is_split ? noise * chance_gain(threadIdx.x + 1, listed) : 0;
      const Choice choice =
          evaluate_position(hist, bin, has_missing, categories, is_one_hot, penalty, node, params);
      const bool is_best = is_best_of_block(is_split ? choice.score : no_score());
      const bool is_better = is_best && is_split && choice.gain > best_gain;
      if (is_better) {
        best_gain = choice.gain;
        best_position = threadIdx.x;
        for (int each = 0; each < parts; ++each) candidates[each] = {};
        candidates->gain = choice.gain;
        candidates->bin = categories ? 0 : bin + 1;
        candidates->flags = choice.flags;
      }
      if (!__syncthreads_or(is_better) || !categories) continue;
      if (is_one_hot ? threadIdx.x == best_position : threadIdx.x <= best_position)
        atomicOr(candidates[part].mask.words + bin / 32, 1u << bin % 32);
    }
  }
  if (threadIdx.x == 0 && best_gain > 0)
    atomicMax(buffers.best_split_keys + in_level, (__double_as_longlong(best_gain) | kColumnMask) - column);
}
