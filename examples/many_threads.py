"""100,000 threads, all alive at the same moment."""

import threading
import time

import psutil

import vthreads

THREADS = 100_000

vthreads.patch_all()
print(
    f"{THREADS:,} threads wait for one event. Most systems refuse this many OS threads.", flush=True
)
began, go, woken = time.perf_counter(), threading.Event(), []
everyone = vthreads.CountDownLatch(THREADS)


def wait(number):
    everyone.count_down()
    go.wait()
    woken.append(number)


threads = [threading.Thread(target=wait, args=(number,)) for number in range(THREADS)]
for thread in threads:
    thread.start()
everyone.wait()
process = psutil.Process()
megabytes, os_threads = process.memory_info().rss >> 20, process.num_threads()
go.set()
for thread in threads:
    thread.join()
print(
    f"with patch_all(): {time.perf_counter() - began:5.2f} s {megabytes:5} MB"
    f" {os_threads:6} OS threads   {len(woken):,} woken"
)
