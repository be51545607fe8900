-- Failed and panicked records are in doubt too.
DROP INDEX steady_records_unresolved;
CREATE INDEX steady_records_in_doubt ON steady_records (id) WHERE state IN (0, 3, 4);

-- As the steady_begin before it. Given the id of the key's call log, it also fails if there is one,
-- which spares every other request a look-up. Logs are records in the namespace steady-calls/NAME.
CREATE FUNCTION steady_begin(
    wanted bytea, lock_key bigint, holder bigint, asked bytea, idle_millis text, call_log bytea
) RETURNS void LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    PERFORM steady_begin(wanted, lock_key, holder, asked, idle_millis);
    IF call_log IS NOT NULL THEN
        PERFORM FROM steady_records WHERE id = call_log;
        IF FOUND THEN
            RAISE 'tower-steady caught a rerun; this is not a fault' USING ERRCODE = 'ST002';
        END IF;
    END IF;
END
$$;

UPDATE steady_schema SET version = 4;
