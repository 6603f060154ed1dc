"""The test rig: the stand-in engine that the demo, bench, doctor, benchmarks and tests all run.

`pattern` is a cache whose bytes show where they belong, `engine` puts an agent over such a cache,
`child` runs any object in another process, and `workloads` has the shapes of real models' caches.
Those four use only pdkv's public names, because they also run beside earlier builds of pdkv.

`prompt`, `decode` and `pair` assemble engines for timing, `roles` connects two hosts, and `model`
replaces the pattern with a real model's KV.
"""
