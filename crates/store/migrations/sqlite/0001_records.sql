-- One row for each operation. Times are milliseconds since 1970, by the database's clock.
CREATE TABLE steady_records (
    id          BLOB     PRIMARY KEY, -- a hash of namespace, scope and key
    version     INTEGER  NOT NULL,    -- of this row's format
    state       INTEGER  NOT NULL,    -- 0 running, 1 succeeded, 2 refused, 3 failed, 4 panicked
    token       INTEGER  NOT NULL,    -- the fencing token
    created_at  INTEGER  NOT NULL,
    expires_at  INTEGER  NOT NULL,    -- the end of the lease while running, then of the retention
    fingerprint BLOB     NOT NULL,
    namespace   TEXT     NOT NULL,
    scope       BLOB     NOT NULL,
    key         TEXT     NOT NULL,
    data        BLOB     NOT NULL     -- the note while running, then the result
);
CREATE INDEX steady_records_expiry ON steady_records (expires_at) WHERE state <> 0;
CREATE INDEX steady_records_unresolved ON steady_records (id) WHERE state = 0;

CREATE TABLE steady_schema (version INTEGER NOT NULL);
INSERT INTO steady_schema VALUES (1);
