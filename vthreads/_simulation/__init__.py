"""Running threads in virtual time and in a chosen order. `vthreads.testing` is the way in.

search      `simulate` and `explore`, with `shrinking` for what they find
series      runs one after another on a carrier, and the caller's watch over them
run         one run: its turns, its `limits` and its end
schedule    which thread goes next, by one of the `strategies`, which `seeds` write as numbers
points      where a thread can be switched out: lines of `users_code`, and synchronisation
clock       virtual time, and `time_calls` for the stdlib's ways of reading it
outside     when a wait depends on the real world, with `endpoints` for sockets and pipes
hooks       all that is patched while a simulation runs
report      the words of a failure
plugin      pytest
"""
