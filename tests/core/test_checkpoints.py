"""The check that a call makes before it leaves its carrier."""

import pytest

import vthreads
from vthreads._core import current_task
from vthreads._core.cancellation import checkpoint, is_clean_up

CLEAN_UPS = """close fclose closedir __exit__ __del__ rollback tpc_rollback pthread_mutex_unlock
    free freeaddrinfo SQLFreeHandle PQfinish PQclear munmap sqlite3_finalize curl_easy_cleanup
    remove rmtree sem_post zmq_ctx_term ReleaseMutex"""
OTHERS = "usleep read commit execute pbkdf2_hmac closest freeze model_fit terminal_size <lambda>"


@pytest.mark.parametrize("name", CLEAN_UPS.split())
def test_a_clean_up_is_known_by_its_name(name):
    assert is_clean_up(name)


@pytest.mark.parametrize("name", OTHERS.split())
def test_another_call_is_no_clean_up(name):
    assert not is_clean_up(name)


def test_a_checkpoint_raises_an_interrupt_once_and_not_in_a_shield():
    def body():
        task = current_task()
        task.interrupt()
        with vthreads.uninterruptible():
            checkpoint(task)
        with pytest.raises(vthreads.Interrupted):
            checkpoint(task)
        checkpoint(task)

    vthreads.run(body)


def test_a_checkpoint_raises_only_a_deadline_that_has_passed():
    def body():
        with vthreads.timeout(60):
            checkpoint(current_task())
        with pytest.raises(TimeoutError), vthreads.timeout(0):
            checkpoint(current_task())

    vthreads.run(body)
