"""10,000 tasks that only wait: on a pool of OS threads, and then on a virtual thread each."""

import time
from concurrent.futures import ThreadPoolExecutor

import vthreads

TASKS, POOL, NAP = 10_000, 200, 0.2


def seconds_with(workers):
    began = time.perf_counter()
    with ThreadPoolExecutor(workers) as executor:
        list(executor.map(time.sleep, [NAP] * TASKS))
    return time.perf_counter() - began


print(f"{TASKS:,} tasks each sleep for {NAP} s.", flush=True)
pooled = seconds_with(POOL)
print(f"{'without':>16}: {pooled:5.2f} s   on a pool of {POOL} OS threads, they queue", flush=True)
vthreads.patch_all()
virtual = seconds_with(TASKS)
print(
    f"with patch_all(): {virtual:5.2f} s   on a thread each, {pooled / virtual:.0f} times as fast"
)
