-- From here on, added_at is when the entry was first due, state 2 also holds entries that are due
-- again, state 4 holds delayed ones, and reason 3 is expired.
ALTER TABLE steady_outbox ADD COLUMN destination TEXT NOT NULL DEFAULT ''; -- empty for the outbox's own
ALTER TABLE steady_outbox ADD COLUMN label TEXT;
ALTER TABLE steady_outbox ADD COLUMN trace TEXT; -- the trace context, as header lines
ALTER TABLE steady_outbox ADD COLUMN expires_at INTEGER;
ALTER TABLE steady_outbox ADD COLUMN abandoned INTEGER NOT NULL DEFAULT 0; -- 1 if a claim lapsed before it was settled

-- Each destination's two queues, and each ordering key's entries in their order.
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
    outbox      TEXT    NOT NULL,
    destination TEXT    NOT NULL,
    until       INTEGER NOT NULL,
    PRIMARY KEY (outbox, destination)
);

UPDATE steady_schema SET version = 4;
