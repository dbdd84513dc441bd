"""The stored format, and the steps from any earlier version to this one.

Each engine's `migration` module runs the steps.
"""

from tallyloop.core.errors import StoreError

# This marks a SQLite file, and PostgreSQL's advisory locks, as ours.
APPLICATION_ID = int.from_bytes(b"taly")


class SqliteOnly(str):
    """A statement that PostgreSQL skips."""


class PostgresOnly(str):
    """A statement that SQLite skips."""


def _identify_rows_by(table: str, unique_index: str) -> PostgresOnly:
    """Identify rows to logical replication, which otherwise needs a primary key for deletions."""
    return PostgresOnly(f"ALTER TABLE {table} REPLICA IDENTITY USING INDEX {unique_index}")


# The session index, which `indexing/index.py` describes. No column that is added to `sessions` may
# have the name of one in `ledger` or `submissions`, or queries that join those would be ambiguous.
_LISTING = (
    "ALTER TABLE sessions ADD active_at INTEGER",
    "ALTER TABLE sessions ADD resting_phase TEXT",
    "ALTER TABLE sessions ADD search_id TEXT",
    "ALTER TABLE sessions ADD title TEXT",
    "ALTER TABLE sessions ADD title_position INTEGER",
    "ALTER TABLE sessions ADD pending BLOB",
    "ALTER TABLE sessions ADD end_kind TEXT",
    "ALTER TABLE sessions ADD end_detail BLOB",
    "ALTER TABLE sessions ADD caps BLOB",
    "CREATE INDEX sessions_by_activity ON sessions (active_at, key)",
    "CREATE INDEX sessions_by_phase ON sessions (resting_phase, active_at, key) "
    "WHERE resting_phase IS NOT NULL",
    """CREATE TABLE session_labels (
        session INTEGER NOT NULL,
        name TEXT NOT NULL,
        value TEXT NOT NULL,
        active_at INTEGER NOT NULL,
        PRIMARY KEY (session, name)
    ) WITHOUT ROWID""",
    "CREATE INDEX session_labels_by_value ON session_labels (name, value, active_at, session)",
    """CREATE TABLE session_texts (
        session INTEGER NOT NULL,
        position INTEGER NOT NULL,
        text TEXT NOT NULL,
        UNIQUE (session, position)
    )""",
    """CREATE TABLE callless_runs (
        session INTEGER NOT NULL,
        run TEXT NOT NULL,
        ended_at INTEGER NOT NULL,
        labels TEXT NOT NULL,
        PRIMARY KEY (session, run)
    ) WITHOUT ROWID""",
    PostgresOnly(
        "ALTER TABLE sessions ALTER title SET STATISTICS 0, ALTER pending SET STATISTICS 0, "
        "ALTER end_detail SET STATISTICS 0"
    ),
    PostgresOnly("ALTER TABLE session_texts ALTER text SET STATISTICS 0"),
    _identify_rows_by("session_texts", "session_texts_session_position_key"),
)

# What makes a long session quick to open. Rows of these tables may be deleted at any time.
_SNAPSHOTS = (
    """CREATE TABLE snapshots (
        session INTEGER NOT NULL,
        page INTEGER NOT NULL,
        data BLOB NOT NULL,
        UNIQUE (session, page)
    )""",
    PostgresOnly("ALTER TABLE snapshots ALTER data SET STATISTICS 0"),
    _identify_rows_by("snapshots", "snapshots_session_page_key"),
)

# Images and documents, each stored once. `files/blobs.py` describes the tables.
_BLOBS = (
    "CREATE TABLE blobs (digest TEXT NOT NULL PRIMARY KEY, data BLOB NOT NULL)",
    """CREATE TABLE blob_references (
        session INTEGER NOT NULL,
        submission TEXT NOT NULL,
        digest TEXT NOT NULL,
        PRIMARY KEY (session, submission, digest)
    ) WITHOUT ROWID""",
    "CREATE INDEX blob_references_by_digest ON blob_references (digest)",
    PostgresOnly("ALTER TABLE blobs ALTER digest SET STATISTICS 0, ALTER data SET STATISTICS 0"),
    PostgresOnly("ALTER TABLE blob_references ALTER digest SET STATISTICS 0"),
)

# What a reply says about its own cost, and about how it was served. The defaults are right for the
# rows of the release with format 1, which may go on writing them.
_BILLING = (
    "ALTER TABLE ledger ADD billed INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE ledger ADD served_model TEXT",
    "ALTER TABLE ledger ADD service_tier TEXT",
    "ALTER TABLE ledger ADD speed TEXT",
)

# How many web searches the provider made for the call.
_SEARCHES = ("ALTER TABLE ledger ADD searches INTEGER NOT NULL DEFAULT 0",)

# Which of a session's agents made the call.
_AGENTS = ("ALTER TABLE ledger ADD agent TEXT",)

# What a submission may ask for, and what became of it. `inbox/submissions.py` has the details.
_SUBMISSIONS = (
    "ALTER TABLE submissions ADD labels TEXT NOT NULL DEFAULT '{}'",
    "ALTER TABLE submissions ADD steers INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE submissions ADD settings BLOB",
    "ALTER TABLE submissions ADD earlier BLOB",
    "ALTER TABLE submissions ADD joined TEXT",
    "ALTER TABLE submissions ADD end_order INTEGER",
    "ALTER TABLE submissions ADD end_seq INTEGER",
    "CREATE INDEX submissions_ended ON submissions (session, end_order) "
    "WHERE end_order IS NOT NULL",
    PostgresOnly(
        "ALTER TABLE submissions ALTER settings SET STATISTICS 0, ALTER earlier SET STATISTICS 0"
    ),
)

# The `until` of the rows of `spending` that total reservations, which belong to no period.
NEVER = 2**63 - 1

# What lets a spending cap admit a call in constant time. See `accounting/reserved_totals.py`.
_ADMISSION = (
    SqliteOnly(
        f"""CREATE TRIGGER reservation_made AFTER INSERT ON reservations BEGIN
        UPDATE spending SET cost = cost + new.cost
        WHERE label = new.label AND value = new.value AND until = {NEVER};
    END"""
    ),
    SqliteOnly(
        f"""CREATE TRIGGER reservation_changed AFTER UPDATE OF cost ON reservations BEGIN
        UPDATE spending SET cost = cost + new.cost - old.cost
        WHERE label = old.label AND value = old.value AND until = {NEVER};
    END"""
    ),
    SqliteOnly(
        f"""CREATE TRIGGER reservation_ended AFTER DELETE ON reservations BEGIN
        UPDATE spending SET cost = cost - old.cost
        WHERE label = old.label AND value = old.value AND until = {NEVER};
    END"""
    ),
    # The schema is named, because the search path is that of whoever changes the reservation.
    PostgresOnly(
        f"""CREATE FUNCTION total_reservations() RETURNS trigger LANGUAGE plpgsql AS $body$
    BEGIN
        IF TG_OP = 'INSERT' THEN
            EXECUTE format(
                'UPDATE %I.spending SET cost = cost + $3 '
                'WHERE label = $1 AND value = $2 AND until = {NEVER} AND since = 0',
                TG_TABLE_SCHEMA
            ) USING new.label, new.value, new.cost;
        ELSE
            EXECUTE format(
                'INSERT INTO %I.spending (label, value, until, since, cost) '
                'VALUES ($1, $2, {NEVER}, txid_current(), $3) '
                'ON CONFLICT (label, value, until, since) '
                'DO UPDATE SET cost = spending.cost + excluded.cost',
                TG_TABLE_SCHEMA
            ) USING old.label, old.value, coalesce(new.cost, 0) - old.cost;
        END IF;
        RETURN NULL;
    END $body$"""
    ),
    PostgresOnly(
        "CREATE TRIGGER total_reservations AFTER INSERT OR UPDATE OF cost OR DELETE "
        "ON reservations FOR EACH ROW EXECUTE FUNCTION total_reservations()"
    ),
    # This follows the triggers, whose creation makes other writers of reservations wait.
    "INSERT INTO spending (label, value, until, since, cost) "
    f"SELECT label, value, {NEVER}, 0, sum(cost) FROM reservations GROUP BY label, value",
)

# Every lease token starts with this, except those of the release with format 1.
LEASE_PREFIX = "2."

_OLD_LEASE = f"substr(NEW.lease, 1, {len(LEASE_PREFIX)}) != '{LEASE_PREFIX}'"
# The old release sets `forgotten` to forget a session or to copy onto it, and so do we. Only we
# clear `active_at` in the same statement.
_STILL_INDEXED = "NEW.active_at IS NOT NULL"
_REFUSAL = "'a newer version of tallyloop has upgraded it, so upgrade tallyloop in this process'"

# A process of the release with format 1 looks at the version only when it connects, so it goes on
# writing after a migration, and keeps none of the above up to date. These triggers confine it to
# sessions that are not indexed. Each watches a column that an ordinary commit does not set.
_GUARDS = (
    SqliteOnly(
        "CREATE TRIGGER refuse_old_lease AFTER UPDATE OF lease ON sessions "
        f"WHEN {_OLD_LEASE} AND {_STILL_INDEXED} BEGIN SELECT RAISE(ABORT, {_REFUSAL}); END"
    ),
    SqliteOnly(
        "CREATE TRIGGER refuse_old_rewrite AFTER UPDATE OF forgotten ON sessions "
        f"WHEN {_STILL_INDEXED} BEGIN SELECT RAISE(ABORT, {_REFUSAL}); END"
    ),
    # Once the store is closed to that release, it may start no run at all, because it could not
    # open a connection to save a result. `postgres/migration.py` says when that is, and takes the
    # same advisory lock.
    PostgresOnly(
        f"""CREATE FUNCTION refuse_old_release() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            PERFORM pg_advisory_xact_lock_shared({APPLICATION_ID}, TG_RELID::int);
            IF {_STILL_INDEXED} OR EXISTS (SELECT FROM tallyloop_format WHERE version > 1) THEN
                RAISE EXCEPTION {_REFUSAL};
            END IF;
            RETURN NULL;
        END $$"""
    ),
    PostgresOnly(
        "CREATE TRIGGER refuse_old_lease AFTER UPDATE OF lease ON sessions FOR EACH ROW "
        f"WHEN ({_OLD_LEASE}) EXECUTE FUNCTION refuse_old_release()"
    ),
    PostgresOnly(
        "CREATE TRIGGER refuse_old_rewrite AFTER UPDATE OF forgotten ON sessions FOR EACH ROW "
        f"WHEN ({_STILL_INDEXED}) EXECUTE FUNCTION refuse_old_release()"
    ),
)

# Step n takes a store from version n to n + 1. A released step never changes: add another. A new
# kind of journal record needs a step too, even an empty one, so that older releases refuse it.
# An unmarked statement is written for SQLite, and `postgres/migration.py` translates it.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        SqliteOnly(f"PRAGMA application_id = {APPLICATION_ID}"),
        # `forgotten` is the number of ledger rows whose records were erased, if any ever were.
        """CREATE TABLE sessions (
            key INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            parent TEXT,
            root TEXT NOT NULL,
            created_at INTEGER NOT NULL,
            updated_at INTEGER NOT NULL,
            phase TEXT NOT NULL DEFAULT 'ready',
            seq INTEGER NOT NULL DEFAULT 0,
            head TEXT NOT NULL DEFAULT '',
            holder TEXT,
            lease TEXT,
            options TEXT NOT NULL DEFAULT '{}',
            forgotten INTEGER
        )""",
        # A record is JSON in a BLOB, because text columns do not survive NUL or lone surrogates.
        """CREATE TABLE journal (
            session INTEGER NOT NULL REFERENCES sessions (key),
            seq INTEGER NOT NULL,
            id TEXT NOT NULL,
            at INTEGER NOT NULL,
            record BLOB NOT NULL,
            UNIQUE (session, seq)
        )""",
        """CREATE TABLE ledger (
            id TEXT NOT NULL UNIQUE,
            session TEXT NOT NULL,
            parent_session TEXT,
            root_session TEXT NOT NULL,
            run TEXT NOT NULL,
            provider TEXT NOT NULL,
            model TEXT NOT NULL,
            purpose TEXT NOT NULL,
            attempt INTEGER NOT NULL,
            fallback INTEGER NOT NULL,
            context_window INTEGER,
            started_at INTEGER NOT NULL,
            labels TEXT NOT NULL,
            status TEXT NOT NULL,
            source TEXT NOT NULL,
            input_tokens INTEGER NOT NULL,
            output_tokens INTEGER NOT NULL,
            cache_read_tokens INTEGER NOT NULL,
            cache_write_tokens INTEGER NOT NULL,
            reasoning_tokens INTEGER NOT NULL,
            cost INTEGER,
            duration_ms INTEGER,
            first_token_ms INTEGER,
            response_id TEXT,
            error TEXT,
            raw_usage TEXT,
            prior_input INTEGER NOT NULL DEFAULT 0,
            tool_calls INTEGER NOT NULL DEFAULT 0,
            run_status TEXT
        )""",
        "CREATE INDEX ledger_by_session ON ledger (session)",
        "CREATE INDEX ledger_by_time ON ledger (started_at)",
        "CREATE INDEX ledger_open_runs ON ledger (session) WHERE run_status = 'open'",
        "CREATE INDEX sessions_by_parent ON sessions (parent) WHERE parent IS NOT NULL",
        """CREATE TABLE spending (
            label TEXT NOT NULL,
            value TEXT NOT NULL,
            until INTEGER NOT NULL,
            since INTEGER NOT NULL,
            cost INTEGER NOT NULL,
            PRIMARY KEY (label, value, until, since)
        ) WITHOUT ROWID""",
        """CREATE TABLE reservations (
            session INTEGER NOT NULL,
            label TEXT NOT NULL,
            value TEXT NOT NULL,
            lease TEXT NOT NULL,
            call TEXT NOT NULL,
            cost INTEGER NOT NULL,
            PRIMARY KEY (session, label, value)
        ) WITHOUT ROWID""",
        """CREATE TABLE submissions (
            session INTEGER NOT NULL,
            id TEXT NOT NULL UNIQUE,
            number INTEGER NOT NULL,
            key TEXT NOT NULL,
            digest TEXT NOT NULL,
            queue TEXT NOT NULL,
            route TEXT NOT NULL,
            status TEXT NOT NULL,
            cancel INTEGER NOT NULL,
            revision INTEGER NOT NULL,
            message BLOB,
            ending BLOB,
            UNIQUE (session, number),
            UNIQUE (session, key)
        )""",
        "CREATE INDEX submissions_open ON submissions (session, number) "
        "WHERE status IN ('queued', 'running', 'paused')",
        PostgresOnly("CREATE TABLE leases (token TEXT PRIMARY KEY, expires TIMESTAMPTZ NOT NULL)"),
        PostgresOnly("ALTER TABLE ledger ADD rowid BIGINT GENERATED ALWAYS AS IDENTITY"),
        PostgresOnly("CREATE INDEX reservations_by_label ON reservations (label, value)"),
        # Room on its page lets a row be updated without touching the indexes.
        PostgresOnly("ALTER TABLE sessions SET (fillfactor = 70)"),
        PostgresOnly("ALTER TABLE ledger SET (fillfactor = 90)"),
        # The planner's statistics would keep samples of content after it was erased.
        PostgresOnly("ALTER TABLE journal ALTER record SET STATISTICS 0"),
        PostgresOnly("ALTER TABLE sessions ALTER options SET STATISTICS 0"),
        PostgresOnly(
            "ALTER TABLE submissions ALTER key SET STATISTICS 0, ALTER digest SET STATISTICS 0, "
            "ALTER message SET STATISTICS 0, ALTER ending SET STATISTICS 0"
        ),
    ),
    (
        *_LISTING,
        *_SNAPSHOTS,
        *_BLOBS,
        *_BILLING,
        *_SEARCHES,
        *_AGENTS,
        *_SUBMISSIONS,
        *_ADMISSION,
        *_GUARDS,
    ),
)


def require_supported(version: int, store_name: str) -> None:
    """Raise `StoreError` if a store's format is newer than any that this release knows."""
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The store {store_name} is from a newer version of tallyloop (format {version}; this "
            f"one reads up to {len(MIGRATIONS)}). Upgrade tallyloop to open it."
        )
