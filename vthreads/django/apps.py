"""The app's entry point, and what it does for every database: close a thread's connections."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import threading
import weakref
from collections.abc import Callable

import django
from django.apps import AppConfig
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import load_backend

from vthreads._cpython.patching import wrap

_own = threading.local()


class VthreadsConfig(AppConfig):  # type: ignore[misc]
    name = "vthreads.django"
    label = "vthreads"

    def ready(self) -> None:
        if django.VERSION < (5, 1):
            raise ImproperlyConfigured(
                f"vthreads.django needs Django 5.1 or later, and this is {django.get_version()}."
            )
        _install()


@functools.cache
def _install() -> None:
    wrap(BaseDatabaseWrapper, "connect", _closing_with_thread)
    postgres = []
    for settings in connections.settings.values():
        with contextlib.suppress(ImproperlyConfigured):  # Django reports that if the alias is used.
            backend = load_backend(settings["ENGINE"]).DatabaseWrapper
            if backend.vendor == "postgresql":
                postgres.append((backend, settings))
    if postgres and all(map(importlib.util.find_spec, ["psycopg", "psycopg_pool"])):
        sharing = importlib.import_module("vthreads.django._backend")
        sharing.install()
        for backend, settings in postgres:
            sharing.add_default_pool(backend, settings)


class _OpenDatabases:
    """It lives in a thread's own storage, and closes the thread's connections as that ends."""

    def __init__(self) -> None:
        self.databases: weakref.WeakSet[BaseDatabaseWrapper] = weakref.WeakSet()
        self._pid = os.getpid()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A fork ends the other threads too, but their connections are still the parent's.
        if not is_finalizing() and self._pid == os.getpid():
            for database in list(self.databases):
                if not database.allow_thread_sharing:
                    with contextlib.suppress(Error):
                        database.close()


def _closing_with_thread(
    connect: Callable[[BaseDatabaseWrapper], None],
) -> Callable[[BaseDatabaseWrapper], None]:
    def noting(database: BaseDatabaseWrapper) -> None:
        if not hasattr(_own, "open"):
            _own.open = _OpenDatabases()
        _own.open.databases.add(database)
        connect(database)

    return functools.wraps(connect)(noting)
