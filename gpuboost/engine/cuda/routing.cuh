// Moves rows down a tree. Rows are visited in storage order, so all reads are sequential.
// The including file says what `Bins` are.
#pragma once
#include "scan.cuh"

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 8;
constexpr int kSharedNodes = 2048;

// These kernels are short of registers and of instructions. So most trees get a lean form, with 16-bit
// positions and no feature whose categories take several lanes.
template <class Position>
constexpr bool kIsLean = sizeof(Position) == 2;

// In a categorical split, `bin` counts on through all of the feature's lanes.
__device__ bool goes_right(Rule rule, u32 bin, const u32* mask) {
  bool right = bin >= rule.bin;
  if (rule.flags & kCategorical) right = __ldg(mask + bin / 32) >> bin % 32 & 1;
  return bin == kMissingBin ? !(rule.flags & kMissingLeft) : right;
}

__device__ Rule rule_of(const Tree& tree, int node) {
  const int2 words = __ldg((const int2*)tree.rules + node);
  return {words.x, (u16)words.y, (u8)(words.y >> 16), (u8)(words.y >> 24)};
}

__device__ int own_row(int i) {
  return (int)(blockIdx.x * kRowsPerThread * kThreads + threadIdx.x) + i * kThreads;
}

// Looks through a feature's further lanes for the one that has the row's category.
__device__ void find_categories(const Bins& bins, const Rule (&rules)[kRowsPerThread],
                                int (&loaded)[kRowsPerThread]) {
  for (int step = 1, is_looking = true; is_looking; ++step) {
    is_looking = false;
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (!(rules[i].flags & kCategorical) || loaded[i] % kBins != kOtherLanesBin) continue;
      loaded[i] = step * kBins + bins.load(own_row(i), rules[i].lane + step);
      is_looking = true;
    }
  }
}

// Takes each of a thread's rows one step down, all loads of a kind at once. A row in a leaf, or past the
// page's end, stays where it is, and its rule says `left == 0`.
template <class Position>
__device__ void step_down(const Bins& bins, const Tree& tree, int (&nodes)[kRowsPerThread],
                          Rule (&rules)[kRowsPerThread]) {
  int loaded[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i)
    rules[i] = own_row(i) < (int)bins.rows ? rule_of(tree, nodes[i]) : Rule{};
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i)
    loaded[i] = bins.load(min(own_row(i), (int)bins.rows - 1), rules[i].lane);
  if (!kIsLean<Position> && tree.mask_words > kMaskWords) find_categories(bins, rules, loaded);
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const u32* mask = kIsLean<Position> ? tree.masks + nodes[i] * kMaskWords : tree.mask(nodes[i]);
    const int child = rules[i].left + goes_right(rules[i], loaded[i], mask);
    nodes[i] = rules[i].left ? child : nodes[i];
  }
}

template <class Position>
__device__ void load_positions(const Position* positions, int rows, int (&nodes)[kRowsPerThread]) {
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i)
    nodes[i] = positions && own_row(i) < rows ? positions[own_row(i)] : 0;
}

// A built child's sampled rows are listed at the start of its parent's segment, in any order. A block counts
// its rows in shared memory and then claims room once a parent; past kSharedNodes parents, a block has
// hardly two rows of the same one, and each row claims its own.
template <class Position>
__device__ void route(const Bins& bins, const Routes& routes, const Tree& tree, int depth) {
  __shared__ int places[kSharedNodes];
  const int first = tree.level_starts[depth], shared_nodes = min(tree.level_size(depth), kSharedNodes);
  if (shared_nodes == 0) return;
  for (int i = threadIdx.x; i < shared_nodes; i += kThreads) places[i] = 0;
  __syncthreads();

  Position* positions = (Position*)routes.positions;
  int nodes[kRowsPerThread], parents[kRowsPerThread], offsets[kRowsPerThread];
  Rule rules[kRowsPerThread];
  load_positions(depth ? positions : nullptr, bins.rows, nodes);
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) parents[i] = nodes[i] - first;
  if (routes.sampled) {
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i)
      parents[i] = own_row(i) < (int)bins.rows && __ldg(routes.sampled + own_row(i)) ? parents[i] : -1;
  }
  step_down<Position>(bins, tree, nodes, rules);

  const auto claim = [&](int parent, int rows) {
    Segment& segment = routes.segments[first + parent];
    return segment.start + atomicAdd(&segment.listed, rows);
  };
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (own_row(i) < (int)bins.rows) positions[own_row(i)] = nodes[i];
    const bool is_built =
        rules[i].left && parents[i] >= 0 && nodes[i] - rules[i].left == !!(rules[i].flags & kBuildsRight);
    offsets[i] = !is_built                   ? -1
                 : parents[i] < kSharedNodes ? atomicAdd(places + parents[i], 1)
                                             : claim(parents[i], 1);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < shared_nodes; i += kThreads) {
    if (places[i]) places[i] = claim(i, places[i]);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (offsets[i] < 0) continue;
    routes.listed_rows[offsets[i] + (parents[i] < kSharedNodes ? places[parents[i]] : 0)] = own_row(i);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    route_rows_lean(Bins bins, Routes routes, Tree tree, i64 depth) {
  route<u16>(bins, routes, tree, depth);
}
extern "C" __global__ void __launch_bounds__(kThreads, 3)
    route_rows(Bins bins, Routes routes, Tree tree, i64 depth) {
  route<u32>(bins, routes, tree, depth);
}

// With positions, every row is at most one step from its leaf.
template <class Position>
__device__ void add(const Bins& bins, const Position* positions, const Tree& tree, float scale,
                    float* margins) {
  int nodes[kRowsPerThread];
  Rule rules[kRowsPerThread];
  float before[kRowsPerThread];
  load_positions(positions, bins.rows, nodes);
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) before[i] = own_row(i) < (int)bins.rows ? margins[own_row(i)] : 0;
  for (bool moved = true; moved;) {
    step_down<Position>(bins, tree, nodes, rules);
    moved = false;
#pragma unroll
    for (const Rule& rule : rules) moved |= rule.left && !positions;
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (own_row(i) < (int)bins.rows)
      margins[own_row(i)] = before[i] + __ldg(&tree.nodes[nodes[i]].value) * scale;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    add_leaves_lean(Bins bins, const u16* positions, Tree tree, double scale, float* margins) {
  add(bins, positions, tree, scale, margins);
}
extern "C" __global__ void __launch_bounds__(kThreads, 3)
    add_leaves(Bins bins, const u32* positions, Tree tree, double scale, float* margins) {
  add(bins, positions, tree, scale, margins);
}
