// Tree traversal: takes each row to its leaf in each tree, with one thread for each row.
#include "packed.cuh"

// Where they fit, a row's values are first copied to a shared-memory bank of its own: the rows of a warp
// ask for different features, which global memory would serve one at a time.
template <class Work>
__device__ void with_thread_row(StridedMatrix values, bool is_staged, Work work) {
  extern __shared__ float staged[];
  const i64 row = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= values.rows) return;
  const auto in_global = [&](int feature) {
    return values.data[row * values.row_stride + feature * values.feature_stride];
  };
  if (!is_staged) return work(row, in_global);
  for (int feature = 0; feature < values.features; ++feature) {
    staged[feature * blockDim.x + threadIdx.x] = in_global(feature);
  }
  work(row, [&](int feature) { return staged[feature * blockDim.x + threadIdx.x]; });
}

struct CsrRows {
  const i64* indptr;
  const int* indices;
  const float* data;
  i64 rows;
};

// A feature is found by bisection among the row's entries, and is missing if it is not among them.
template <class Work>
__device__ void with_thread_row(CsrRows csr, Work work) {
  const i64 row = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= csr.rows) return;
  const i64 first = csr.indptr[row];
  const int count = csr.indptr[row + 1] - first;
  const int* indices = csr.indices + first;
  work(row, [&](int feature) {
    int low = 0;
    for (int left = count; left > 1; left -= left / 2) {
      if (indices[low + left / 2] <= feature) low += left / 2;
    }
    return count && indices[low] == feature ? csr.data[first + low] : __int_as_float(0x7fc00000);
  });
}

struct Leaf {
  int number;
  float value;
};

template <class ValueOf>
__device__ Leaf leaf_of(PackedTrees trees, i64 tree, ValueOf value_of) {
  const Node* nodes = trees.nodes + trees.starts[tree];
  int number = 0;
  Node node = nodes[0];
  while (node.left != kLeaf) {
    const float value = value_of(node.feature & (kMissingLeft - 1));
    number = goes_left(node.payload, node.feature, value, trees.sets) ? node.left : node.right;
    node = nodes[number];
  }
  return {number, __int_as_float(node.payload)};
}

struct AddMargins {
  PackedTrees trees;
  i64 first_tree, end_tree, parallel_trees, outputs, rows;
  float* margins;

  // Adds in tree order, as the CPU does.
  template <class ValueOf>
  __device__ void operator()(i64 row, ValueOf value_of) const {
    for (i64 output = 0; output < outputs; ++output) {
      float margin = margins[output * rows + row];
      for (i64 first = first_tree + output * parallel_trees; first < end_tree;
           first += outputs * parallel_trees) {
        for (i64 tree = first; tree < first + parallel_trees; ++tree) {
          margin += leaf_of(trees, tree, value_of).value;
        }
      }
      margins[output * rows + row] = margin;
    }
  }
};

struct AddVectorMargins {
  PackedTrees trees;
  i64 first_tree, end_tree;
  const float* vectors;  // [nodes, outputs]
  i64 outputs, rows;
  float* margins;

  // Adds in tree order, as the CPU does.
  template <class ValueOf>
  __device__ void operator()(i64 row, ValueOf value_of) const {
    for (i64 tree = first_tree; tree < end_tree; ++tree) {
      const float* leaf = vectors + (trees.starts[tree] + leaf_of(trees, tree, value_of).number) * outputs;
      for (i64 output = 0; output < outputs; ++output) margins[output * rows + row] += leaf[output];
    }
  }
};

struct FindLeaves {
  PackedTrees trees;
  i64 first_tree, end_tree;
  int* leaves;

  template <class ValueOf>
  __device__ void operator()(i64 row, ValueOf value_of) const {
    for (i64 tree = first_tree; tree < end_tree; ++tree) {
      leaves[row * (end_tree - first_tree) + tree - first_tree] = leaf_of(trees, tree, value_of).number;
    }
  }
};

extern "C" __global__ void add_margins(StridedMatrix values, i64 is_staged, PackedTrees trees, i64 first_tree,
                                       i64 end_tree, i64 parallel_trees, i64 outputs, float* margins) {
  with_thread_row(values, is_staged,
                  AddMargins{trees, first_tree, end_tree, parallel_trees, outputs, values.rows, margins});
}

// A warp for each margin. Its threads find the leaves of 32 trees at once, and add them in tree order.
extern "C" __global__ void add_few_margins(StridedMatrix values, PackedTrees trees, i64 first_tree,
                                           i64 end_tree, i64 parallel_trees, i64 outputs, float* margins) {
  constexpr int kWarp = 32;
  const int item = (blockIdx.x * blockDim.x + threadIdx.x) / kWarp, thread = threadIdx.x % kWarp;
  if (item >= outputs * values.rows) return;
  const int output = item / values.rows, count = (end_tree - first_tree) / outputs, parallel = parallel_trees;
  const float* row = values.data + item % values.rows * values.row_stride;
  float margin = margins[item];
  for (int first = 0; first < count; first += kWarp) {
    const int own = min(first + thread, count - 1);
    const i64 tree = first_tree + (own / parallel * outputs + output) * parallel + own % parallel;
    const float value =
        leaf_of(trees, tree, [&](int feature) { return row[feature * values.feature_stride]; }).value;
    for (int other = 0; other < min(kWarp, count - first); ++other)
      margin += __shfl_sync(0xffffffff, value, other);
  }
  __syncwarp();
  if (thread == 0) margins[item] = margin;
}

extern "C" __global__ void add_margins_of_sparse(CsrRows csr, PackedTrees trees, i64 first_tree, i64 end_tree,
                                                 i64 parallel_trees, i64 outputs, float* margins) {
  with_thread_row(csr, AddMargins{trees, first_tree, end_tree, parallel_trees, outputs, csr.rows, margins});
}

extern "C" __global__ void add_vector_margins(StridedMatrix values, i64 is_staged, PackedTrees trees,
                                              i64 first_tree, i64 end_tree, const float* vectors, i64 outputs,
                                              float* margins) {
  with_thread_row(values, is_staged,
                  AddVectorMargins{trees, first_tree, end_tree, vectors, outputs, values.rows, margins});
}

extern "C" __global__ void add_vector_margins_of_sparse(CsrRows csr, PackedTrees trees, i64 first_tree,
                                                        i64 end_tree, const float* vectors, i64 outputs,
                                                        float* margins) {
  with_thread_row(csr, AddVectorMargins{trees, first_tree, end_tree, vectors, outputs, csr.rows, margins});
}

extern "C" __global__ void find_leaves(StridedMatrix values, i64 is_staged, PackedTrees trees, i64 first_tree,
                                       i64 end_tree, int* leaves) {
  with_thread_row(values, is_staged, FindLeaves{trees, first_tree, end_tree, leaves});
}

extern "C" __global__ void find_leaves_of_sparse(CsrRows csr, PackedTrees trees, i64 first_tree, i64 end_tree,
                                                 int* leaves) {
  with_thread_row(csr, FindLeaves{trees, first_tree, end_tree, leaves});
}
