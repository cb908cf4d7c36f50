"""Whether a statement may leave state in the server's session, judged from its text.

Only what is known to leave none passes: one statement, of a listed kind, that calls only harmless
functions. Triggers, views, defaults, constraints and policies call functions too, so their
definitions are read from the server's catalog and judged in the same way.
"""

import contextlib
import functools
import re
from collections import defaultdict
from typing import Any, NamedTuple

from psycopg import ClientCursor, Connection, DatabaseError, sql

from vthreads._os.unpatched import monotonic

_SHELF_LIFE = 30.0  # A change that another process makes to the schema is seen within so long.
_LONGEST_CACHED = 10_000

# Comments and strings are followed as far as is needed to tell where they end. A nested comment, a
# string whose end depends on how backslashes are read, or a dollar quote leaves an `odd` token.
TOKEN = re.compile(
    r"""
    --[^\n\r]* | /\*(?:[^*/]|\*(?!/)|/(?!\*))*+\*/
    | (?P<value> %s | %\(\w+\)s | \$\d+ | [eE]'(?:[^'\\]|\\.|'')*+' | '(?:[^'\\]|\\[^'])*+' )
    | "(?P<quoted>(?:[^"]|"")*+)"
    | (?P<odd> [uU]&" | /\* | ['"$] )
    | (?P<word> [^\W\d][\w$]* )
    | (?P<mark> \S )
    """,
    re.VERBOSE | re.DOTALL,
)
SEQUENCE_READERS = {"currval", "lastval"}
_ODD = "$"
_WRITES = {"delete", "insert", "merge", "truncate", "update"}
_HARMLESS_KINDS = {
    *("explain", "lock", "notify", "select", "show", "table", "values", "with", *_WRITES),
    *("abort", "begin", "commit", "end", "release", "rollback", "savepoint", "start"),
}
_VOLATILE_BUT_HARMLESS = [
    *("clock_timestamp", "timeofday", "pg_sleep", "pg_sleep_for", "pg_sleep_until", "pg_notify"),
    *("random", "gen_random_uuid", "gen_random_bytes", "uuid_generate_v4", "uuidv4", "uuidv7"),
    *("pg_advisory_xact_lock", "pg_advisory_xact_lock_shared", "pg_is_in_recovery"),
    *("pg_try_advisory_xact_lock", "pg_try_advisory_xact_lock_shared"),
    *("tsvector_update_trigger", "tsvector_update_trigger_column"),
]
_NAMING_THE_SESSION = ["inet_client_port", "pg_backend_pid"]

# The server does not check that a function is as stable as it claims. So only its own functions and
# those of extensions are believed. Objects that were made after initdb have OIDs from 16384.
_HARMLESS_CALLS = """
    SELECT name FROM (
        SELECT proname::text AS name, proname = ANY(%s) OR provolatile <> 'v' AND proname <> ALL(%s)
            AS is_stable,
            oid < 16384 OR oid IN (
                SELECT objid FROM pg_depend WHERE deptype = 'e' AND classid = 'pg_proc'::regclass
            ) AS is_believed
        FROM pg_proc
        UNION ALL SELECT word, true, true FROM pg_get_keywords()
    ) AS calls GROUP BY name HAVING bool_and(is_stable AND is_believed)
"""
# Each row is a relation, whether reading it is enough, and SQL that is then run or a table reached.
_DEFINITIONS = """
    SELECT relname::text, on_read, coalesce(definition, '') FROM pg_class JOIN (
        SELECT ev_class, true, pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class >= 16384
        UNION ALL SELECT polrelid, true,
            concat(pg_get_expr(polqual, polrelid), ' ', pg_get_expr(polwithcheck, polrelid))
            FROM pg_policy
        UNION ALL SELECT tgrelid, false, tgfoid::regproc::text || '()' FROM pg_trigger
            WHERE NOT tgisinternal
        UNION ALL SELECT adrelid, false, pg_get_expr(adbin, adrelid) FROM pg_attrdef
        UNION ALL SELECT conrelid, false, pg_get_expr(conbin, conrelid) FROM pg_constraint
            WHERE contype = 'c'
        UNION ALL SELECT confrelid, false, conrelid::regclass::text FROM pg_constraint
            WHERE contype = 'f' AND (confdeltype <> 'a' OR confupdtype <> 'a')
        UNION ALL SELECT inhparent, false, inhrelid::regclass::text FROM pg_inherits
    ) AS parts(relation, on_read, definition) ON relation = oid WHERE relkind <> 'm'
"""
# Each row is a table, with the sequences of its identity columns and of its defaults.
_TABLES = """
    SELECT relname::text, array_remove(array_agg(sequence::int8), NULL) FROM pg_class LEFT JOIN (
        SELECT refobjid, objid FROM pg_depend JOIN pg_sequence ON seqrelid = objid
            WHERE classid = 'pg_class'::regclass
        UNION SELECT adrelid, refobjid FROM pg_depend JOIN pg_sequence ON seqrelid = refobjid
            JOIN pg_attrdef ON pg_attrdef.oid = objid WHERE classid = 'pg_attrdef'::regclass
    ) AS uses(relation, sequence) ON relation = oid WHERE relkind IN ('r', 'p') GROUP BY relname
"""
_READS_SEQUENCES = """
    SELECT 1 FROM pg_proc WHERE oid >= 16384 AND prosrc ~* 'currval|lastval'
        AND NOT pg_is_other_temp_schema(pronamespace)
"""


class Statement(NamedTuple):
    text: str
    is_plain: bool  # It is one statement of a harmless kind, and its text has been understood.
    changes_schema: bool
    writes: bool
    names: frozenset[str]
    calls: frozenset[str]
    inserts_into: frozenset[str]


def parse(query: object, connection: Connection[Any]) -> Statement:
    if isinstance(query, sql.Composable):
        query = query.as_string(connection)
    text = query if isinstance(query, str) else "unknown"
    return _parse(text) if len(text) > _LONGEST_CACHED else _parse_cached(text)


def _parse(text: str) -> Statement:
    tokens = [
        # A quoted name keeps its opening quote, so that it is never taken for a keyword.
        word.lower() or mark or (value and "?") or (odd and _ODD) or '"' + quoted.replace('""', '"')
        for value, quoted, odd, word, mark in TOKEN.findall(text)
        if value or quoted or odd or word or mark
    ]
    while tokens and tokens[-1] == ";":
        tokens.pop()
    words = set(tokens)
    calls, targets, writes, makes_table = set(), set(), False, False
    for index, token in enumerate(tokens):
        if len(token) == 1 and not token.isidentifier():
            continue
        start = index  # This is where the name begins, with its schema.
        while start > 1 and tokens[start - 1] == ".":
            start -= 2
        before = tokens[start - 1] if start else ""
        after = tokens[index + 1] if index + 1 < len(tokens) else ""
        writes |= token in _WRITES and before not in ("for", "key")  # `FOR UPDATE` only locks.
        if before == "into" and after != ".":
            targets.add(token.lstrip('"'))
            makes_table |= tokens[start - 2] not in ("insert", "merge")
        elif after == "(" and before not in ("as", "recursive", "with"):
            calls.add(token.lstrip('"'))
    kind = next((token for token in tokens if token != "("), "select")
    is_lasting = words.isdisjoint({"temp", "temporary"})
    return Statement(
        text=text,
        is_plain=not makes_table and _is_harmless_kind(kind, tokens, words),
        changes_schema=kind == "do" or (is_lasting and not words.isdisjoint({"alter", "create"})),
        writes=writes,
        names=frozenset(word.lstrip('"') for word in words),
        calls=frozenset(calls),
        inserts_into=frozenset(targets),
    )


_parse_cached = functools.lru_cache(maxsize=2048)(_parse)


def _is_harmless_kind(kind: str, tokens: list[str], words: set[str]) -> bool:
    if words & {";", _ODD} or (kind == "explain" and words & {"create", "declare", "execute"}):
        return False
    if kind == "set":  # A custom setting has a dot in its name, and stays defined for the session.
        is_custom = any("." in token for token in tokens[2:4])
        return tokens[1:2] in (["constraints"], ["local"], ["transaction"]) and not is_custom
    return kind in _HARMLESS_KINDS


class _Schema(NamedTuple):
    harmless_calls: frozenset[str]
    stateful_reads: frozenset[str]
    stateful_writes: frozenset[str]
    sequences: dict[str, frozenset[int]]  # This is by table.


class Catalog:
    """What one database's catalog says. Any thread may use it, since a schema is replaced whole."""

    def __init__(self) -> None:
        self._schema: _Schema | None = None  # While this is None, every statement is in doubt.
        self._expires_at = 0.0
        self._version = 0

    def expire(self) -> None:
        self._version += 1
        self._schema, self._expires_at = None, 0.0

    def refresh(self, connection: Connection[Any]) -> None:
        """Read the catalog if that is due. `connection` is in autocommit mode."""
        if monotonic() < self._expires_at:
            return
        if self._expires_at:  # It is only old, so the other threads need not read it too.
            self._expires_at = monotonic() + _SHELF_LIFE
        version = self._version
        # Reading a definition waits for a lock on its table, whose holder may wait for this thread.
        with contextlib.suppress(DatabaseError):
            with connection.transaction(), ClientCursor(connection) as cursor:
                cursor.execute("SET LOCAL lock_timeout = 100")
                schema = _read_schema(cursor)
            if version == self._version:
                self._schema, self._expires_at = schema, monotonic() + _SHELF_LIFE

    def may_leave_state(self, statement: Statement) -> bool:
        schema = self._schema
        if schema is None or not statement.is_plain:
            return True
        stateful = schema.stateful_writes if statement.writes else schema.stateful_reads
        return not (
            statement.calls <= schema.harmless_calls
            and statement.names.isdisjoint(stateful)
            and all(table in schema.sequences for table in statement.inserts_into)
        )

    def sequences_used_by(self, statement: Statement) -> set[int]:
        if self._schema is None or not statement.writes:
            return set()
        tables = statement.names if "default" in statement.names else statement.inserts_into
        return {each for table in tables for each in self._schema.sequences.get(table, ())}


def _read_schema(cursor: ClientCursor[Any]) -> _Schema:
    listed = [_VOLATILE_BUT_HARMLESS, _NAMING_THE_SESSION]
    harmless = frozenset(name for (name,) in cursor.execute(_HARMLESS_CALLS, listed))
    sequences = {table: frozenset(oids) for table, oids in cursor.execute(_TABLES)}
    reads: set[str] = set()
    writes = {"pg_settings"}
    reads_sequences = bool(cursor.execute(_READS_SEQUENCES).rowcount)
    readers: defaultdict[str, set[str]] = defaultdict(set)
    writers: defaultdict[str, set[str]] = defaultdict(set)
    for relation, on_read, definition in cursor.execute(_DEFINITIONS):
        part = _parse(definition)
        reads_sequences |= bool(part.calls & SEQUENCE_READERS)
        # `Sequences` looks after the `nextval` of a default.
        if part.calls - harmless - (set() if on_read else {"nextval"}):
            (reads if on_read else writes).add(relation)
        for name in part.names:
            writers[name].add(relation)
            if on_read:
                readers[name].add(relation)
    if reads_sequences:  # `Sequences` cannot reach into the schema's own code.
        writes |= {table for table, oids in sequences.items() if oids}
    stateful_reads = _with_users(reads, readers)
    stateful_writes = _with_users({*stateful_reads, *writes}, writers)
    return _Schema(harmless, stateful_reads, stateful_writes, sequences)


def _with_users(relations: set[str], users: dict[str, set[str]]) -> frozenset[str]:
    """Add each relation whose definition leads to one of `relations`."""
    found = set(relations)
    while relations := {user for name in relations for user in users.get(name, ())} - found:
        found |= relations
    return frozenset(found)
