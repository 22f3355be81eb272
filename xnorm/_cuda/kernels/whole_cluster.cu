// Never launched. The driver is asked whether it could be, with a multiprocessor for each block.

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(MAX_THREADS, MIN_BLOCKS)
    whole_cluster() {}
