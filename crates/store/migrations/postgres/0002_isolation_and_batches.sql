-- Both functions keep the search_path that they are created under, whatever a session sets later.
-- steady_hold stays, for replicas that still run the release before.

-- Holds a key until the transaction ends, or fails if it is held or recorded already.
--
-- It inserts an abandoned record with no names, which the commit replaces. The primary key sees
-- rows that a snapshot does not, and takes no predicate lock, so this is right at every isolation
-- level. If the work commits by itself, that record commits too, and the key is not run again.
CREATE FUNCTION steady_begin(wanted bytea, lock_key bigint, holder bigint, asked bytea, idle_millis text)
RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    now_millis bigint := date_part('epoch', statement_timestamp()) * 1000;
    free boolean;
BEGIN
    -- The table's id keeps the locks of two schemas apart.
    free := pg_try_advisory_xact_lock(lock_key # 'steady_records'::regclass::oid::bigint);
    -- Reading first lets a replay lock no row. Under SERIALIZABLE it would conflict with other keys.
    IF free AND current_setting('transaction_isolation') <> 'serializable' THEN
        PERFORM FROM steady_records WHERE id = wanted AND (state = 0 OR expires_at > now_millis);
        free := NOT FOUND;
    END IF;
    IF free THEN
        INSERT INTO steady_records AS held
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
$$;

-- Makes a batch of writes, under READ COMMITTED. Each array has one element for each write. One
-- with no fence is a claim, and one with no state is a deletion. The result is 0 if it was applied,
-- 1 if it found the record that follows, 2 if it was fenced, and 3 if a transaction holds its key.
CREATE FUNCTION steady_write(
    new_version smallint, ids bytea[], lock_keys bigint[], fences bigint[], lapsed boolean[],
    states smallint[], tokens bigint[], ttls bigint[], fingerprints bytea[], bodies bytea[],
    namespaces text[], scopes bytea[], keys text[]
) RETURNS TABLE (
    version smallint, state smallint, token bigint, ttl bigint, age bigint, fingerprint bytea,
    data bytea, place bigint, result smallint
) LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
#variable_conflict use_column
DECLARE
    now_millis bigint := date_part('epoch', statement_timestamp()) * 1000;
    w record;
    unnamed boolean;
BEGIN
    -- Every batch locks its rows in the same order, so none deadlock.
    FOR w IN
        SELECT * FROM unnest(
            ids, lock_keys, fences, lapsed, states, tokens, ttls, fingerprints, bodies,
            namespaces, scopes, keys
        ) WITH ORDINALITY AS writes (
            id, lock_key, fence, lapsed, state, token, ttl, fingerprint, data,
            namespace, scope, key, place
        ) ORDER BY id
    LOOP
        place := w.place;
        data := NULL;
        IF w.fence IS NOT NULL THEN
            IF w.state IS NULL THEN
                DELETE FROM steady_records
                WHERE id = w.id AND token = w.fence AND (NOT w.lapsed OR expires_at <= now_millis);
            ELSE
                UPDATE steady_records
                SET version = new_version, state = w.state, token = w.token,
                    expires_at = now_millis + w.ttl, fingerprint = w.fingerprint, data = w.data
                WHERE id = w.id AND token = w.fence AND (NOT w.lapsed OR expires_at <= now_millis);
            END IF;
            result := CASE WHEN FOUND THEN 0 ELSE 2 END;
        ELSE
            LOOP
                SELECT version, state, token, expires_at - now_millis, now_millis - created_at,
                    fingerprint, data, key = ''
                INTO version, state, token, ttl, age, fingerprint, data, unnamed
                FROM steady_records WHERE id = w.id AND (state = 0 OR expires_at > now_millis);
                result := 1;
                IF unnamed THEN
                    UPDATE steady_records SET namespace = w.namespace, scope = w.scope, key = w.key
                    WHERE id = w.id;
                END IF;
                EXIT WHEN unnamed IS NOT NULL;
                -- The insert would hold up the whole batch until that transaction ended.
                result := 3;
                EXIT WHEN NOT pg_try_advisory_xact_lock_shared(
                    w.lock_key # 'steady_records'::regclass::oid::bigint
                );
                INSERT INTO steady_records AS held
                VALUES (w.id, new_version, w.state, w.token, now_millis, now_millis + w.ttl,
                    w.fingerprint, w.namespace, w.scope, w.key, w.data)
                ON CONFLICT (id) DO UPDATE
                SET version = new_version, state = w.state, token = w.token, created_at = now_millis,
                    expires_at = now_millis + w.ttl, fingerprint = w.fingerprint, data = w.data
                WHERE held.state <> 0 AND held.expires_at <= now_millis;
                result := 0;
                EXIT WHEN FOUND;
            END LOOP;
        END IF;
        RETURN NEXT;
    END LOOP;
END
$$;

UPDATE steady_schema SET version = 2;
