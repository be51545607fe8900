-- One row for each operation. Times are milliseconds since 1970, by the database's clock.
CREATE TABLE steady_records (
    id          bytea    PRIMARY KEY, -- a hash of namespace, scope and key
    version     smallint NOT NULL,    -- of this row's format
    state       smallint NOT NULL,    -- 0 running, 1 succeeded, 2 refused, 3 failed, 4 panicked
    token       bigint   NOT NULL,    -- the fencing token
    created_at  bigint   NOT NULL,
    expires_at  bigint   NOT NULL,    -- the end of the lease while running, then of the retention
    fingerprint bytea    NOT NULL,
    namespace   text     NOT NULL,
    scope       bytea    NOT NULL,
    key         text     NOT NULL,
    data        bytea    NOT NULL     -- the note while running, then the result
);
CREATE INDEX steady_records_expiry ON steady_records (expires_at) WHERE state <> 0;
CREATE INDEX steady_records_unresolved ON steady_records (id) WHERE state = 0;

CREATE TABLE steady_schema (version smallint NOT NULL);
INSERT INTO steady_schema VALUES (1);
