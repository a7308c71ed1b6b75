"""What grading adds to a trivial answer: the median step of the code environment, each on code it has not seen.

python benchmarks/grading.py
"""

import statistics
import time

import drillyard

env, seconds = drillyard.make("code"), []
for number in range(200):
    env.reset(drillyard.Task(0, id="easy-1"))
    started = time.perf_counter()
    step = env.step(f"def sum_of_squares(xs):\n    return sum(x * x for x in xs)  # {number}")
    seconds.append(time.perf_counter() - started)
    assert step.solved
print(f"median {1000 * statistics.median(seconds):.1f} ms, slowest {1000 * max(seconds):.1f} ms")
