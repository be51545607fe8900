-- One row for each outbox entry that has not been delivered. Times are milliseconds since 1970.
CREATE TABLE steady_outbox (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    outbox     TEXT    NOT NULL,
    key        TEXT    NOT NULL,
    ordering   TEXT,                       -- a hash of the outbox and the ordering key
    state      INTEGER NOT NULL DEFAULT 2, -- 0 set aside, 1 claimed or to be retried, 2 new, 3 behind another
    token      INTEGER NOT NULL DEFAULT 0, -- the fencing token
    attempts   INTEGER NOT NULL DEFAULT 0,
    reason     INTEGER,                    -- if set aside: 0 unknown, 1 refused, 2 unreadable
    added_at   INTEGER NOT NULL,
    due_at     INTEGER NOT NULL,           -- the end of the lease or the pause; 0 if set aside
    claimed_at INTEGER,                    -- until the claim is settled
    doubted_at INTEGER,                    -- the first claim that may have led to an effect
    payload    BLOB    NOT NULL            -- one byte of version, then JSON
);
CREATE INDEX steady_outbox_due ON steady_outbox (outbox, state, due_at, id);
CREATE INDEX steady_outbox_order ON steady_outbox (ordering, state, id) WHERE ordering IS NOT NULL;

UPDATE steady_schema SET version = 2;
