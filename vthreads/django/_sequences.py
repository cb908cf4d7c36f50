"""A session's `currval` and `lastval`, which move with it from connection to connection.

Nearly every INSERT sets them and few programs read them, so keeping the connection for their sake
would defeat the pool. They are saved and cleared before the connection is given back. A statement
that reads them later calls temporary functions, which fall back on the saved values.
"""

import json
import re
from typing import Any

from psycopg import ClientCursor, Connection

from vthreads._sync.waits import timeout
from vthreads.django._statements import SEQUENCE_READERS, TOKEN, Statement

_LONGEST_SAVE = 5.0
_LAST = "0"  # No sequence has this OID, so it is the key of `lastval`.
_SAVE = """
    DO $$ DECLARE saved jsonb := '{{}}'; sequence oid; BEGIN
        FOREACH sequence IN ARRAY '{{0,{oids}}}'::oid[] LOOP BEGIN
            saved := saved || jsonb_build_object(
                sequence, CASE sequence WHEN 0 THEN lastval() ELSE currval(sequence) END);
        EXCEPTION WHEN OTHERS THEN NULL; END; END LOOP;
        PERFORM set_config('vthreads.sequences', saved::text, true);
    END $$;
    DISCARD SEQUENCES;
    SELECT current_setting('vthreads.sequences')
"""
_READER = """
    CREATE OR REPLACE FUNCTION pg_temp.{name}({parameter}) RETURNS int8 LANGUAGE plpgsql AS $$
    DECLARE saved int8 := '{saved}'::jsonb ->> {key}; BEGIN
        RETURN pg_catalog.{name}({argument});
    EXCEPTION WHEN object_not_in_prerequisite_state THEN
        IF saved IS NULL THEN RAISE; END IF;
        RETURN saved;
    END $$
"""
_FIELDS = {
    "currval": {"parameter": "regclass", "argument": "$1", "key": "$1::oid::text"},
    "lastval": {"parameter": "", "argument": "", "key": f"'{_LAST}'"},
}
_BLOCK = re.compile(r"\s*do\b", re.IGNORECASE)
_OPENING = re.compile(r"\s*\(")
_QUALIFIER = re.compile(r"pg_catalog\.$", re.IGNORECASE)


class Sequences:
    def __init__(self) -> None:
        self.in_use: set[int] = set()  # These may have been used on the connection that is held.
        self._saved: dict[str, int] = {}

    def save(self, connection: Connection[Any]) -> None:
        """`connection` is in autocommit mode, and about to be given back."""
        if self.in_use:
            oids = ",".join(map(str, self.in_use))
            with timeout(_LONGEST_SAVE), ClientCursor(connection) as cursor:
                cursor.execute(_SAVE.format(oids=oids))
                while cursor.nextset():
                    pass
                self._saved.update(json.loads(cursor.fetchall()[0][0]))
            self.in_use.clear()

    def restore(self, connection: Connection[Any], statement: Statement) -> str | None:
        """Return the text to run in place of a statement that reads saved values."""
        readers = statement.calls & SEQUENCE_READERS
        if not (self._saved and readers):
            return None
        for name in readers:
            connection.execute(
                _READER.format(name=name, saved=json.dumps(self._saved), **_FIELDS[name])
            )
        pieces: list[str] = []
        text, end = statement.text, 0
        is_block = _BLOCK.match(text)  # What lies between its dollar quotes is code, and not data.
        for token in TOKEN.finditer(text):
            if token["odd"] and not (is_block and token["odd"] == "$"):
                break
            if (token["word"] or "").lower() in readers and _OPENING.match(text, token.end()):
                pieces += _QUALIFIER.sub("", text[end : token.start()]), "pg_temp."
                end = token.start()
        return "".join([*pieces, text[end:]])
