"""What to tell a server that is about to run Django with a database connection for each thread.

It looks only at modules that the program has imported, so it never loads or sets up Django.
"""

import sys

_APP = "vthreads.django"


def advice() -> str | None:
    """One line for the log, or None. Call it once the application is loaded."""
    registry = sys.modules.get("django.apps")
    if registry is None or "django.db" not in sys.modules or not registry.apps.ready:
        return None
    databases = sys.modules["django.db"].connections.settings
    servers = {
        alias: database
        for alias, database in databases.items()
        if not database["ENGINE"].endswith((".dummy", ".sqlite3", ".spatialite"))
    }
    if servers and not registry.apps.is_installed(_APP):
        return (
            "Each Django request in progress holds a database connection, so a burst can exhaust"
            f' them. Add "{_APP}" to INSTALLED_APPS, and threads will share a PostgreSQL pool.'
        )
    unpooled = [alias for alias, database in servers.items() if not database["OPTIONS"].get("pool")]
    if unpooled:
        return (
            f"Django has no connection pool for {', '.join(map(repr, unpooled))}, so each request"
            " in progress holds a connection. For PostgreSQL install psycopg[pool] and set"
            ' OPTIONS["pool"]; otherwise keep --worker-connections below the database\'s limit.'
        )
    return None
