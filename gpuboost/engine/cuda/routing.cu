// Moves rows down a tree. Rows are visited in storage order, so all reads are sequential.
#include "scan.cuh"

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 8;
constexpr int kSharedNodes = 2048;

__device__ bool goes_right(Rule rule, u32 bin, const Mask& mask) {
  bool right = bin >= rule.bin;
  if (rule.flags & kCategorical) right = __ldg(mask.words + bin / 32) >> bin % 32 & 1;
  return bin == kMissingBin ? !(rule.flags & kMissingLeft) : right;
}

__device__ Rule rule_of(const Tree& tree, int node) {
  const int2 words = __ldg((const int2*)tree.rules + node);
  return {words.x, (u16)words.y, (u8)(words.y >> 16), (u8)(words.y >> 24)};
}

__device__ int own_row(int i) {
  return (int)(blockIdx.x * kRowsPerThread * kThreads + threadIdx.x) + i * kThreads;
}

// Takes each of a thread's rows one step down, all loads of a kind at once. A row in a leaf, or past the
// page's end, stays where it is, and its rule says `left == 0`.
__device__ void step_down(const Tiles& bins, const Tree& tree, int (&nodes)[kRowsPerThread],
                          Rule (&rules)[kRowsPerThread]) {
  int loaded[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i)
    rules[i] = own_row(i) < (int)bins.rows ? rule_of(tree, nodes[i]) : Rule{};
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i)
    loaded[i] = __ldg(&bins.at(min(own_row(i), (int)bins.rows - 1), rules[i].lane));
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int child = rules[i].left + goes_right(rules[i], loaded[i], tree.masks[nodes[i]]);
    nodes[i] = rules[i].left ? child : nodes[i];
  }
}

template <class Position>
__device__ void load_positions(const Position* positions, int rows, int (&nodes)[kRowsPerThread]) {
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i)
    nodes[i] = positions && own_row(i) < rows ? positions[own_row(i)] : 0;
}

// A built child's rows are listed at the start of its parent's segment, in any order. A block counts
// its rows in shared memory and then claims room once a parent; past kSharedNodes parents, a block has
// hardly two rows of the same one, and each row claims its own.
template <class Position>
__device__ void route_rows(const Tiles& bins, const Routes& routes, const Tree& tree, int depth) {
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
  step_down(bins, tree, nodes, rules);

  const auto claim = [&](int parent, int rows) {
    Segment& segment = routes.segments[first + parent];
    return segment.start + atomicAdd(&segment.listed, rows);
  };
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (own_row(i) < (int)bins.rows) positions[own_row(i)] = nodes[i];
    const bool is_built = rules[i].left && nodes[i] - rules[i].left == !!(rules[i].flags & kBuildsRight);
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
    route_rows_16(Tiles bins, Routes routes, Tree tree, Level level) {
  route_rows<u16>(bins, routes, tree, level.depth);
}
extern "C" __global__ void __launch_bounds__(kThreads, 4)
    route_rows_32(Tiles bins, Routes routes, Tree tree, Level level) {
  route_rows<u32>(bins, routes, tree, level.depth);
}

// One block, after route_rows: divides each parent's segment between its children.
extern "C" __global__ void plan_spans(Routes routes, Tree tree, Level level) {
  const int first_child = tree.level_starts[level.depth + 1];
  int listed = 0;
  for (int batch = tree.level_starts[level.depth]; batch < first_child; batch += blockDim.x) {
    const int id = batch + threadIdx.x;
    const Rule rule = id < first_child ? tree.rules[id] : Rule{};
    const Segment parent = rule.left ? routes.segments[id] : Segment{};
    const int before = block_prefix(parent.listed, listed);
    if (!rule.left) continue;
    const int built = !!(rule.flags & kBuildsRight);
    routes.segments[id].listed = 0;
    routes.segments[rule.left + built] = {parent.start, parent.listed, 0};
    routes.segments[rule.left + !built] = {parent.start + parent.listed, parent.rows - parent.listed, 0};
    routes.spans[level.next_first_slot + (rule.left - first_child) / 2] = {parent.start,
                                                                           before + parent.listed};
  }
}

// With positions, every row is at most one step from its leaf.
template <class Position>
__device__ void add_leaves(const Tiles& bins, const Position* positions, const Tree& tree, float* margins) {
  int nodes[kRowsPerThread];
  Rule rules[kRowsPerThread];
  float before[kRowsPerThread];
  load_positions(positions, bins.rows, nodes);
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) before[i] = own_row(i) < (int)bins.rows ? margins[own_row(i)] : 0;
  for (bool moved = true; moved;) {
    step_down(bins, tree, nodes, rules);
    moved = false;
#pragma unroll
    for (const Rule& rule : rules) moved |= rule.left && !positions;
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (own_row(i) < (int)bins.rows) margins[own_row(i)] = before[i] + __ldg(&tree.nodes[nodes[i]].value);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    add_leaves_16(Tiles bins, const u16* positions, Tree tree, float* margins) {
  add_leaves(bins, positions, tree, margins);
}
extern "C" __global__ void __launch_bounds__(kThreads, 4)
    add_leaves_32(Tiles bins, const u32* positions, Tree tree, float* margins) {
  add_leaves(bins, positions, tree, margins);
}
