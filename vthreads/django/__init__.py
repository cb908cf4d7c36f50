"""A Django app with which a thread holds a PostgreSQL connection only while it needs one.

One request, from end to end:

1. Django connects, and gets a `Session` in place of psycopg's connection (`_backend`).
2. For a statement, the session borrows a connection from Django's own pool (`_lender`). It gives
   that back once no transaction is open and no cursor has rows left to read (`_session`).
3. A statement that might leave state in the server's session (`_statements`), or any use of the raw
   connection, makes the session keep its connection. The one state that is too common for that,
   the last values taken from sequences, moves with the session (`_sequences`).
4. Django closes the session as the request ends, and `apps` does as the thread ends. A connection
   that was kept is closed, and the pool opens another. `DISCARD ALL` would not be enough: it leaves
   custom settings defined, and it cannot reach what was done to psycopg's object.
"""
