// Sums the trees' leaves for each row, in tree order, as the CPU does. packing.py explains the layout.
using i64 = long long;

constexpr int kFeatureBits = 28, kMissingLeft = 1 << kFeatureBits, kCategorical = 2 << kFeatureBits;
constexpr int kLeaf = -1;
constexpr float kLowestValue = -0x1.fffffep127f;

struct Values {
  const float* data;
  i64 rows, features, row_stride, feature_stride;
};

struct alignas(16) Node {
  int payload, feature, left, right;
};

struct Packed {
  const i64* starts;
  const Node* nodes;
  const int* sets;
};

__device__ bool goes_left(Node node, float value, const int* sets) {
  if (value != value) return node.feature & kMissingLeft;
  if (!(node.feature & kCategorical)) return fmaxf(value, kLowestValue) < __int_as_float(node.payload);
  const int* set = sets + node.payload;
  const int category = value, word = (category >> 5) - set[0];
  return !(word >= 0 && word < set[1] && set[2 + word] >> (category & 31) & 1);
}

template <class ValueOf>
__device__ float add_trees(float margin, Packed trees, i64 first, i64 end, i64 step, ValueOf value_of) {
  for (i64 tree = first; tree < end; tree += step) {
    const Node* nodes = trees.nodes + trees.starts[tree];
    Node node = nodes[0];
    while (node.left != kLeaf) {
      const float value = value_of(node.feature & (kMissingLeft - 1));
      node = nodes[goes_left(node, value, trees.sets) ? node.left : node.right];
    }
    margin += __int_as_float(node.payload);
  }
  return margin;
}

// A thread a row. Where they fit, a row's values are first copied to a shared-memory bank of its own:
// the rows of a warp ask for different features, which global memory would serve one at a time.
extern "C" __global__ void add_margins(Values values, i64 is_staged, Packed trees, i64 first_round,
                                       i64 end_round, i64 outputs, float* margins) {
  extern __shared__ float staged[];
  const i64 row = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= values.rows) return;
  const auto in_global = [&](int feature) {
    return values.data[row * values.row_stride + feature * values.feature_stride];
  };
  const auto in_shared = [&](int feature) { return staged[feature * blockDim.x + threadIdx.x]; };
  for (int feature = 0; is_staged && feature < values.features; ++feature) {
    staged[feature * blockDim.x + threadIdx.x] = in_global(feature);
  }
  for (i64 output = 0; output < outputs; ++output) {
    float& margin = margins[output * values.rows + row];
    const i64 first = first_round * outputs + output, end = end_round * outputs;
    margin = is_staged ? add_trees(margin, trees, first, end, outputs, in_shared)
                       : add_trees(margin, trees, first, end, outputs, in_global);
  }
}
