"""A view and a task that query, and then wait until 30 threads have: more than the pool has."""

import os
import threading

import celery
from django.db import connection
from django.http import HttpResponse
from django.urls import path

import vthreads

crowd = threading.Barrier(30)
app = celery.Celery(broker=os.environ.get("REDIS_URL"), backend=os.environ.get("REDIS_URL"))


@app.task(name="meet")
def meet():
    with connection.cursor() as cursor:
        cursor.execute("SELECT current_setting('app.value', true)")
        (leaked,) = cursor.fetchone()
        crowd.wait(30)
        cursor.execute("SET app.value = 1")
    return f"{leaked} {vthreads.is_virtual()}"


urlpatterns = [path("", lambda request: HttpResponse(meet.run()))]
