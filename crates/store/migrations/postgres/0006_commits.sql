-- These two run in every operation's transaction. Their bodies name the schema, which costs less than
-- a search_path of their own.
DO $migration$ BEGIN

-- Holds a key until the transaction ends. It fails if the key is held or recorded already or, given
-- the id of the key's call log, if there is one.
--
-- It inserts an abandoned record with no names, which steady_commit replaces. The primary key sees rows
-- that a snapshot does not, and takes no predicate lock, so this is right at every isolation level. If
-- the work commits by itself, that record commits too, and the key is not run again.
EXECUTE format($function$
CREATE OR REPLACE FUNCTION steady_begin(
    wanted bytea, lock_key bigint, holder bigint, asked bytea, idle_millis text, call_log bytea
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    now_millis bigint := date_part('epoch', statement_timestamp()) * 1000;
    -- The table's id keeps the locks of two schemas apart.
    free boolean := pg_try_advisory_xact_lock(lock_key # %1$L::regclass::oid::bigint);
BEGIN
    -- Reading first lets a replay lock no row. Under SERIALIZABLE it would conflict with other keys.
    IF free AND current_setting('transaction_isolation') <> 'serializable' THEN
        PERFORM FROM %1$s WHERE id IN (wanted, call_log);
        IF FOUND THEN
            PERFORM FROM %1$s WHERE id = wanted AND (state = 0 OR expires_at > now_millis);
            free := NOT FOUND;
            IF free AND EXISTS (SELECT FROM %1$s WHERE id = call_log) THEN
                RAISE 'tower-steady caught a rerun; this is not a fault' USING ERRCODE = 'ST002';
            END IF;
        END IF;
    END IF;
    IF free THEN
        INSERT INTO %1$s AS held
        VALUES (wanted, 1, 0, holder, now_millis, now_millis, asked, '', '', '', '')
        ON CONFLICT (id) DO UPDATE
        SET version = 1, state = 0, token = holder, created_at = now_millis, expires_at = now_millis,
            fingerprint = asked, data = ''
        WHERE held.state <> 0 AND held.expires_at <= now_millis;
        free := FOUND;
    END IF;
    IF NOT free THEN
        RAISE 'tower-steady caught a duplicate; this is not a fault' USING ERRCODE = 'ST001';
    END IF;
    -- Lets the holder's process find this session, and end it, if it loses the connection.
    free := pg_try_advisory_xact_lock(holder);
    -- Frees the key of a host that vanishes without a word.
    idle_millis := set_config('idle_in_transaction_session_timeout', idle_millis, true);
END
$$
$function$, format('%I.steady_records', current_schema()));

-- Writes the record that the transaction has put in the setting steady.record. The call has no
-- arguments, so it can be sent together with COMMIT, and no reply appears in a logged statement.
EXECUTE format($function$
CREATE FUNCTION steady_commit() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    now_millis bigint := date_part('epoch', statement_timestamp()) * 1000;
    staged text[] := current_setting('steady.record');
BEGIN
    INSERT INTO %1$s (
        id, version, state, token, expires_at, fingerprint, data, namespace, scope, key, created_at
    ) VALUES (
        staged[1]::bytea, staged[2]::smallint, staged[3]::smallint, staged[4]::bigint,
        now_millis + staged[5]::bigint, staged[6]::bytea, staged[7]::bytea, staged[8],
        staged[9]::bytea, staged[10], now_millis
    ) ON CONFLICT (id) DO UPDATE
    SET version = excluded.version, state = excluded.state, token = excluded.token,
        expires_at = excluded.expires_at, fingerprint = excluded.fingerprint, data = excluded.data,
        namespace = excluded.namespace, scope = excluded.scope, key = excluded.key,
        created_at = excluded.created_at;
END
$$
$function$, format('%I.steady_records', current_schema()));

END $migration$;

-- Adds an outbox entry in the caller's transaction, and returns the key that it will be sent under.
CREATE FUNCTION steady_outbox_add(
    outbox text,
    payload jsonb,
    destination text DEFAULT '',
    ordered_by text DEFAULT NULL,
    delay interval DEFAULT '0',
    label text DEFAULT NULL,
    max_age interval DEFAULT '7 days'
) RETURNS text LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    body bytea := convert_to(payload::text, 'UTF8');
    control CONSTANT text := '[[:cntrl:]]';
    due bigint := date_part('epoch', statement_timestamp()) * 1000 + ceil(date_part('epoch', delay) * 1000);
    -- gen_random_uuid needs PostgreSQL 13.
    new_key uuid := left(encode(sha256(convert_to(
        concat_ws(' ', random(), random(), clock_timestamp(), txid_current()), 'UTF8'
    )), 'hex'), 32);
    problem text := CASE
        WHEN (octet_length(outbox) BETWEEN 1 AND 255 AND outbox !~ control) IS NOT TRUE
            THEN 'outbox must have 1 to 255 bytes, and no control character'
        WHEN (octet_length(body) <= 2 << 20) IS NOT TRUE
            THEN 'payload must not be null, and must take at most 2 MiB as JSON'
        WHEN (octet_length(destination) <= 1024 AND destination !~ control) IS NOT TRUE
            THEN 'destination must not be null, and must have at most 1,024 bytes and no control character'
        WHEN (delay BETWEEN '0' AND '100 years') IS NOT TRUE
            THEN 'delay must be from zero to 100 years'
        WHEN (max_age BETWEEN '1 millisecond' AND '100 years') IS NOT TRUE
            THEN 'max_age must be from 1 millisecond to 100 years'
    END;
BEGIN
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'steady_outbox_add: ' || problem;
    END IF;
    INSERT INTO steady_outbox (
        outbox, key, destination, ordering, label, payload, state, added_at, due_at, expires_at
    ) VALUES (
        outbox, new_key, destination,
        encode(sha256(convert_to(outbox || chr(10) || destination || chr(10) || ordered_by, 'UTF8')), 'hex'),
        left(regexp_replace(label, control, ' ', 'g'), 200), decode('01', 'hex') || body,
        CASE WHEN delay = '0' THEN 2 ELSE 4 END, due, due, due + date_part('epoch', max_age) * 1000
    );
    RETURN new_key;
END
$$;

UPDATE steady_schema SET version = 6;
