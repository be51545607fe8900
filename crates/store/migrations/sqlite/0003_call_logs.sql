-- Failed and panicked records are in doubt too. The old index stays, for replicas that still run
-- the release before.
CREATE INDEX steady_records_in_doubt ON steady_records (id) WHERE state IN (0, 3, 4);

UPDATE steady_schema SET version = 3;
