"""Random forests: many deep trees at a time, on the bins that boosting uses."""
