"""The time and memory of the network for pictures, against the picture's size.

python benchmarks/image_scaling.py
"""

import resource
import time

import torch

import unrolled_vamp as uvamp

net = uvamp.load("image")
print("| size | seconds | against 256×256 | peak memory (GB) |\n| --- | --- | --- | --- |")
base = None
for size, repeats in ((256, 3), (1024, 1)):
    operator = uvamp.ScrambledDCT((size, size), 0.25)
    y, times = operator(torch.rand(size, size)), []
    for _ in range(repeats):
        start = time.perf_counter()
        net(y, operator)
        times.append(time.perf_counter() - start)
    base = base or min(times)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"| {size}×{size} | {min(times):.2f} | {min(times) / base:.1f} | {peak:.2f} |")
