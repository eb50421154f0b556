"""Examining a cluster, or this host, and saying how to cure what is wrong."""

from gpuboost.doctor.cluster import examine_cluster
from gpuboost.doctor.findings import Finding, Outcome
from gpuboost.doctor.host import examine_host

__all__ = ["Finding", "Outcome", "examine_cluster", "examine_host"]
