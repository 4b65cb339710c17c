"""The time and memory of the network for pictures, against the picture's size.

OMP_NUM_THREADS=1 python benchmarks/image_scaling.py
"""

import resource
import time

import torch

import unrolled_vamp as uvamp

net = uvamp.load("image")
print("| size | CPU seconds | against 256×256 | peak memory (GB) |\n| --- | --- | --- | --- |")
base = None
for shape, repeats in (((1, 256, 256), 3), ((8, 256, 256), 1), ((1, 1024, 1024), 1)):
    operator = uvamp.ScrambledDCT(shape[1:], 0.25)
    y, times = operator(torch.rand(shape)), []
    for _ in range(repeats):
        start = time.process_time()
        net(y, operator)
        times.append(time.process_time() - start)
    base = base or min(times)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"| {'×'.join(map(str, shape))} | {min(times):.2f} | {min(times) / base:.1f} | {peak:.2f} |"
    )
