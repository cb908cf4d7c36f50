"""Carriers, their queues, timers and reactors, and the pools that they belong to."""
