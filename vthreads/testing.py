"""Test threaded code in virtual time, and search its schedules for races."""

from vthreads._simulation.errors import Counterexample, Deadlock
from vthreads._simulation.search import explore, settle, simulate

__all__ = ["Counterexample", "Deadlock", "explore", "settle", "simulate"]
