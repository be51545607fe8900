-- From here on, added_at is when the entry was first due, state 2 also holds entries that are due
-- again, state 4 holds delayed ones, and reason 3 is expired. steady_outbox_round and
-- steady_outbox_order stay for the relays of 0.2.0.
ALTER TABLE steady_outbox
    ADD COLUMN destination text NOT NULL DEFAULT '', -- empty for the outbox's own
    ADD COLUMN label text,
    ADD COLUMN trace text,                           -- the trace context, as header lines
    ADD COLUMN expires_at bigint,
    ADD COLUMN abandoned bigint NOT NULL DEFAULT 0;  -- 1 if a claim lapsed before it was settled

-- Each destination's two queues, and each ordering key's entries in their order. A query that sorts
-- by "id + 0" cannot be planned as a walk along the primary key, past every other destination.
CREATE INDEX steady_outbox_new ON steady_outbox (outbox, destination, (id + 0))
WHERE state = 2 AND attempts = 0;
CREATE INDEX steady_outbox_repeats ON steady_outbox (outbox, destination, attempts, id DESC)
WHERE state = 2 AND attempts > 0;
CREATE INDEX steady_outbox_first ON steady_outbox (ordering, (attempts = 0), id) WHERE ordering IS NOT NULL;
CREATE INDEX steady_outbox_expiry ON steady_outbox (outbox, expires_at) WHERE state IN (2, 3);
-- For listing and counting one destination. Only a query that spells "destination || ''" can use it,
-- so no queue is ever read through it.
CREATE INDEX steady_outbox_destination ON steady_outbox (outbox, (destination || ''), (id + 0));

CREATE TABLE steady_outbox_pauses (
    outbox      text   NOT NULL,
    destination text   NOT NULL,
    until       bigint NOT NULL,
    PRIMARY KEY (outbox, destination)
);

-- What a transaction's advisory lock can say that it has added to: one ordering key, any key of one
-- destination, or any key of the outbox.
CREATE FUNCTION steady_outbox_scopes(tab oid, outbox text, destination text, ordering text)
RETURNS int[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY[
        hashtext(tab::text || ordering),
        hashtext(tab::text || outbox || chr(10) || destination),
        hashtext(tab::text || outbox)
    ]
$$;

-- Shows relays that an ordered entry is not yet committed, so that later entries wait for it. The lock
-- is shared, and so blocks no transaction. It holds the scope and the low half of the entry's id.
-- PostgreSQL has room for few locks, so after each 32 a transaction names a wider scope.
CREATE FUNCTION steady_outbox_announce() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    scopes int[] := steady_outbox_scopes(TG_RELID, NEW.outbox, NEW.destination, NEW.ordering);
    held int[] := coalesce(nullif(current_setting('steady.outbox_scopes', true), ''), '{}');
    scope int := scopes[least(cardinality(held) / 32 + 1, 3)];
BEGIN
    IF NOT held && scopes THEN
        PERFORM pg_try_advisory_xact_lock_shared(scope, NEW.id::bit(32)::int),
            set_config('steady.outbox_scopes', (held || scope)::text, true);
    END IF;
    RETURN NULL;
END
$$;
CREATE TRIGGER steady_outbox_announce AFTER INSERT ON steady_outbox
FOR EACH ROW WHEN (NEW.ordering IS NOT NULL) EXECUTE FUNCTION steady_outbox_announce();

-- Prepares a transaction of the store's own, and returns the time. Given an outbox's name, it first
-- waits for its turn on that outbox.
--
-- The table's size changes faster than its statistics, so the planner is held to the indexes. The
-- timeouts end the turn of a host that vanishes without a word.
CREATE FUNCTION steady_outbox_begin(tab regclass, wanted text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
        set_config('enable_sort', 'off', true), set_config('jit', 'off', true),
        set_config('plan_cache_mode', 'force_generic_plan', true),
        set_config('idle_in_transaction_session_timeout', '5000', true),
        set_config('tcp_user_timeout', '5000', true),
        pg_advisory_xact_lock(tab::oid::int, hashtext('round ' || wanted));
    RETURN date_part('epoch', clock_timestamp()) * 1000;
END
$$;

UPDATE steady_schema SET version = 5;
