"""What Datadog's profiler and memray are given. Each is a stand-in with the names that we use."""

from tests.support import program


def test_datadog_gets_the_virtual_threads_and_no_others():
    def script():
        import sys
        import threading
        from types import ModuleType, SimpleNamespace
        from unittest import mock

        import vthreads
        from tests.support import until

        class Profiler:
            _active_instance, _profiler = None, SimpleNamespace(_stack_collector_enabled=True)

            def start(self):
                Profiler._active_instance = self

        def new_sample():
            samples.append(sample := mock.Mock())
            return sample

        def seen(method):
            done = [s for s in samples[:] if s.flush_sample.called and getattr(s, method).called]
            return {call.args[0] for sample in done for call in sample.push_frame.call_args_list}

        def idle():
            stop.wait()

        def busy():
            while not stop.is_set():
                pass

        samples, stop, module = [], threading.Event(), ModuleType("profiler")
        module.Profiler = Profiler
        sys.modules["ddtrace.profiling.profiler"] = module
        ddup = SimpleNamespace(SampleHandle=new_sample)
        sys.modules["ddtrace.internal.datadog.profiling.ddup"] = ddup
        vthreads.patch_all()
        Profiler().start()
        for target in (idle, busy):
            vthreads.Thread.of_virtual().daemon().start(target)
        until(lambda: "idle" in seen("push_walltime") and "busy" in seen("push_cputime"))
        assert "until" not in seen("push_walltime")
        stop.set()

    assert not program(script).stderr


def test_once_memray_tracks_each_new_thread_has_an_os_thread():
    def script():
        import sys
        import threading
        from types import ModuleType

        import vthreads
        from tests.support import os_thread, results

        def count_os_threads():
            everyone = threading.Barrier(5)
            return len(set(results([vthreads.spawn(meet, everyone) for _ in range(5)])))

        def meet(everyone):
            everyone.wait()
            return os_thread()

        memray = sys.modules["memray._memray"] = ModuleType("memray")
        memray.start_thread_trace = lambda *event: None
        vthreads.configure(parallelism=1)
        vthreads.patch_all()
        assert count_os_threads() < 5
        threading.setprofile(memray.start_thread_trace)
        assert count_os_threads() == 5

    program(script)
