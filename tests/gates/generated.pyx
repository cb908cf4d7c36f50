# cython: language_level=3
"""Cython makes callables at run time, shares their classes, and compares slots."""

cdef extern from "pthread.h":
    unsigned long pthread_self()

finalised = []


def thread():
    return pthread_self()


def closure():
    return lambda: pthread_self()


def generator():
    while True:
        yield pthread_self()


async def coroutine():
    return pthread_self()


async def async_generator():
    yield pthread_self()


cdef class Base:
    def __del__(self):
        finalised.append(pthread_self())

    cpdef method(self):
        return pthread_self()

    def call_method(self):
        return self.method()
