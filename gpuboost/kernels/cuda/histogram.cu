// Builds the histograms in blocks that sum 16 columns or more.
#include "histogram.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    build_histograms(FeatureGroups groups, ColumnPacking packing, const float2* gradients,
                     RowPartitioner partitioner, Tree tree, Level level, BinColumnTables bin_columns,
                     AllowedFeatures features, SplitBuffers buffers, OutputStrides strides, i64 width,
                     i64 replaces) {
  build<SharedHistogram<4>>(groups, packing, strides.own(gradients), partitioner, tree, level, bin_columns,
                            features, strides.own(buffers), width, replaces);
}

// On the same grid: clears the nodes that build_histograms will add to.
extern "C" __global__ void __launch_bounds__(kThreads)
    clear_shared_nodes(ColumnPacking packing, RowPartitioner partitioner, Tree tree, Level level,
                       BinColumnTables bin_columns, AllowedFeatures features, SplitBuffers buffers,
                       OutputStrides strides, i64 width) {
  buffers = strides.own(buffers);
  for_each_part(BuiltRows(partitioner, tree, level), width, packing, [&](Part part) {
    if (part.is_first && !part.may_replace())
      Target{level.histogram(buffers.histograms, part.slot), bin_columns, packing, level, (int)width}.clear(
          features);
  });
}
