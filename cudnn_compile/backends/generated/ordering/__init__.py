"""The kernels in which the order of elements counts: TOP_K, SCAN, and the handling of repeated indices in SCATTER."""
