"""Grows boosted trees on one rank of a gang. Knows no Dask."""
