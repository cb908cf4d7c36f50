"""A task that moves to another worker when it is half done, and the task that takes it over."""

import os

import celery

import vthreads


def hand_over(data):
    celery.current_app.send_task("take_over", [data], queue="second", task_id="moved")


def square(number, workers):
    if number == 5:
        workers.append(vthreads.park_and_serialize(hand_over))
    return number * number


@celery.shared_task(bind=True, name="add_squares", soft_time_limit=60, autoretry_for=[KeyError])
def add_squares(self, count):
    workers, total = [os.getpid()], 0
    try:
        for number in range(count):
            total += square(number, workers)
        return {"total": total, "workers": workers, "task": self.name}
    finally:
        print(f"cleaning up after {count} squares")


@celery.shared_task(name="take_over")
def take_over(data):
    return vthreads.unpark_serialized(data, os.getpid()).result()
