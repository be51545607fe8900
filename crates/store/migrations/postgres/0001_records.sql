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

-- Holds a key until the transaction ends, or fails if it is held or recorded already.
CREATE FUNCTION steady_hold(wanted bytea, lock_key bigint, idle_millis text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    now_millis bigint := date_part('epoch', statement_timestamp()) * 1000;
    live boolean;
BEGIN
    -- The table's id keeps the locks of two schemas apart.
    IF pg_try_advisory_xact_lock(lock_key # 'steady_records'::regclass::oid::bigint) THEN
        -- A statement of its own, so that it sees whatever the lock's last holder committed.
        SELECT state = 0 OR expires_at > now_millis INTO live FROM steady_records WHERE id = wanted;
        IF live IS NOT TRUE THEN
            IF current_setting('transaction_read_only')::bool THEN
                RAISE read_only_sql_transaction;
            ELSIF FOUND THEN
                DELETE FROM steady_records WHERE id = wanted AND state <> 0 AND expires_at <= now_millis;
            END IF;
            -- Frees the key of a host that vanishes without a word.
            idle_millis := set_config('idle_in_transaction_session_timeout', idle_millis, true);
            RETURN;
        END IF;
    END IF;
    RAISE 'tower-steady caught a duplicate; this is not a fault' USING ERRCODE = 'ST001';
END
$$;

CREATE TABLE steady_schema (version smallint NOT NULL);
INSERT INTO steady_schema VALUES (1);
