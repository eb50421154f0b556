// Scores leaves and splits. cpu/gain.py does the same float64 operations in the same order, and breaks ties
// in the same way.
#pragma once
#include "scan.cuh"

constexpr double kGainNoise = 0x1p-40;

__device__ inline double no_score() { return __longlong_as_double(-(1ll << 52)); }  // Minus infinity.

// The regularised loss of a leaf within one node's bounds, for splits on one feature.
struct SplitEvaluator {
  SplitParams params;
  double gradient_unit, hessian_unit;
  float lower_bound, upper_bound;
  int direction;

  __device__ SplitEvaluator(const Node& node, SplitParams params, const double* units, int direction = 0)
      : params(params),
        gradient_unit(units[0]),
        hessian_unit(units[1]),
        lower_bound(node.lower_bound),
        upper_bound(node.upper_bound),
        direction(direction) {}

  __device__ i64 hessian(GradientSum sum) const { return sum.hessian >> (int)params.count_bits; }
  __device__ double cover(GradientSum sum) const { return hessian(sum) * hessian_unit; }
  __device__ double damped(GradientSum sum) const { return cover(sum) + params.reg_lambda; }
  __device__ bool is_heavy_enough(GradientSum sum) const {
    return hessian(sum) > 0 && cover(sum) >= params.min_child_weight;
  }
  __device__ bool has_enough_rows(GradientSum sum) const {
    return (sum.hessian & ((1ll << (int)params.count_bits) - 1)) >= params.min_child_samples;
  }

  __device__ double shrunk_gradient(GradientSum sum) const {
    const double gradient = sum.gradient * gradient_unit;
    return copysign(fmax(fabs(gradient) - params.reg_alpha, 0.0), gradient);
  }

  __device__ double free_weight(GradientSum sum) const { return -shrunk_gradient(sum) / damped(sum); }
  __device__ double weight(GradientSum sum) const {
    const double free = free_weight(sum);
    return free < lower_bound ? lower_bound : free > upper_bound ? upper_bound : free;
  }

  __device__ double score_at(GradientSum sum, double at) const {
    const double slope = sum.gradient * gradient_unit * at + params.reg_alpha * fabs(at);
    return -(2 * slope + damped(sum) * at * at);
  }

  __device__ double score(GradientSum sum) const {
    return params.is_bounded ? score_at(sum, weight(sum)) : -free_weight(sum) * shrunk_gradient(sum);
  }

  // The sum of both scores. Without bounds, it takes one division.
  __device__ double score(GradientSum left, GradientSum right, int direction) const {
    if (!is_heavy_enough(left) || !is_heavy_enough(right)) return no_score();
    if (params.count_bits && !(has_enough_rows(left) && has_enough_rows(right))) return no_score();
    if (params.is_bounded) {
      const double wl = weight(left), wr = weight(right);
      return wl == wr || (wr - wl) * direction < 0 ? no_score() : score_at(left, wl) + score_at(right, wr);
    }
    const double gl = shrunk_gradient(left), hl = damped(left), gr = shrunk_gradient(right),
                 hr = damped(right);
    return (gl * gl * hr + gr * gr * hl) / (hl * hr);
  }
};

// A bound on what the best set of `taken` among `present` categories gains by chance, in units of the noise.
// It is near the bits that name such a set, but needs no logarithm, which devices round differently.
__device__ inline double chance_gain(int taken, int present) {
  const double root = sqrt(4.0 * taken * (present - taken)) / present;
  return present * root * sqrt(root);
}

// The best split that a thread has seen. Of equal scores the lower `order` wins; its last bit is set if
// missing values go right.
struct BestSplit {
  double score = no_score();
  int order = 0;
  GradientSum left{};

  __device__ bool beats(const BestSplit& other) const {
    return score > other.score || (score == other.score && order < other.order);
  }

  __device__ void consider(const SplitEvaluator& evaluator, GradientSum new_left, GradientSum total,
                           int new_order) {
    const int direction =
        new_order / 2 ? evaluator.direction : 0;  // Missing values are neither high nor low.
    const BestSplit other{evaluator.score(new_left, total - new_left, direction), new_order, new_left};
    if (other.beats(*this)) *this = other;
  }

  __device__ void consider_both_ways(const SplitEvaluator& evaluator, GradientSum left_with_missing,
                                     GradientSum missing, GradientSum total, int choice) {
    consider(evaluator, left_with_missing, total, 2 * choice);
    if (missing.hessian) consider(evaluator, left_with_missing - missing, total, 2 * choice + 1);
  }

  __device__ BestSplit of_warp() const {
    double top = score;
    for (int distance = kWarp / 2; distance; distance /= 2)
      top = fmax(top, __shfl_xor_sync(kWholeWarp, top, distance));
    int first = score == top ? order * kWarp + threadIdx.x % kWarp : 0x7fffffff;
    for (int distance = kWarp / 2; distance; distance /= 2)
      first = min(first, __shfl_xor_sync(kWholeWarp, first, distance));
    return {top, first / kWarp, from_thread(left, first % kWarp)};
  }
};

// One node's histogram from a column on. That of a node that was not built is its parent's less its
// sibling's.
struct NodeHistogram {
  const GradientSum *built, *parent;
  GradientSum* kept;  // Where such a difference must be left for the next level, or null.

  __device__ NodeHistogram(const Node& node, int in_level, int column, Level level,
                           BinColumnTables bin_columns, SplitBuffers buffers) {
    const int first = bin_columns.first_bin[column];
    const bool is_built = level.is_built(node);
    built = level.histogram(buffers.histograms + first, level.built_slot(in_level));
    parent = is_built ? nullptr : level.histogram(buffers.parents + first, node.parent_slot);
    kept = is_built || !level.keep_histograms
               ? nullptr
               : level.histogram(buffers.histograms + first, level.slot_of(node, in_level));
  }

  __device__ GradientSum operator[](int hist_bin) const {
    return parent ? parent[hist_bin] - built[hist_bin] : built[hist_bin];
  }
};

// For one thread. Writes the candidate and returns its split key, or 0 if it is not worth making.
__device__ inline u64 write_candidate(BestSplit best, const SplitEvaluator& evaluator, GradientSum total,
                                      bool has_missing, int bin, int flags, int in_level, int column,
                                      Level level, SplitBuffers buffers) {
  const double unsplit = evaluator.score(total), gain = best.score - unsplit;
  if (!(gain > fabs(unsplit) * kGainNoise && gain >= evaluator.params.gamma)) return 0;

  // Where training saw no missing value, one goes with the greater weight.
  const bool left_is_heavier = 2 * best.left.hessian >= total.hessian;
  const bool missing_left = has_missing ? best.order % 2 == 0 : left_is_heavier;
  Candidate& candidate = *buffers.candidate(level, in_level, column);
  candidate.left = best.left;
  candidate.gain = gain;
  candidate.bin = bin;
  candidate.flags = flags + missing_left * kMissingLeft + left_is_heavier * kBuildsRight;
  return (__double_as_longlong(gain) | kColumnMask) - column;
}

__device__ inline void offer_split(u64 split_key, int in_level, SplitBuffers buffers) {
  if (split_key) atomicMax(buffers.best_split_keys + in_level, split_key);
}
