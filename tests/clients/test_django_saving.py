"""Saving a thread inside a transaction would commit half of it."""

from tests.support import program


def test_djangos_transaction_is_refused_and_rolled_back(package):
    def check():
        import django
        from django.conf import settings
        from django.db import transaction

        import vthreads

        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        settings.configure(DATABASES={"default": database})
        django.setup()

        def execute(sql):
            return django.db.connection.cursor().execute(sql).fetchall()

        def transfer():
            execute("INSERT INTO ledger VALUES (1)")
            vthreads.park_and_serialize(len)

        def in_block():
            with transaction.atomic():
                transfer()

        def body(job):
            execute("CREATE TABLE ledger (amount)")
            try:
                job()
            except vthreads.SerializationError as error:
                return str(error), execute("SELECT * FROM ledger")

        for job in in_block, transaction.atomic(transfer):
            message, rows = vthreads.run(body, job)
            assert "Atomic comes from a library" in message and not rows, message

    package("django")
    program(check)
