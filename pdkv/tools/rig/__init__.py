"""The processes and the self-identifying caches that the demo and the benchmarks run on."""
