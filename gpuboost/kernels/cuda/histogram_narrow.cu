// Builds the histograms in blocks that sum fewer than 16 columns.
#include "histogram.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    build_narrow_histograms(FeatureGroups groups, ColumnPacking packing, const float2* gradients,
                            RowPartitioner partitioner, Tree tree, Level level, BinColumnTables bin_columns,
                            AllowedFeatures features, SplitBuffers buffers, OutputStrides strides, i64 width,
                            i64 replaces) {
  build<SharedHistogram<1>>(groups, packing, strides.own(gradients), partitioner, tree, level, bin_columns,
                            features, strides.own(buffers), width, replaces);
}
