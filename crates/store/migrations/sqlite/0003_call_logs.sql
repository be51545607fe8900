-- Failed and panicked records are in doubt too.
DROP INDEX steady_records_unresolved;
CREATE INDEX steady_records_in_doubt ON steady_records (id) WHERE state IN (0, 3, 4);

UPDATE steady_schema SET version = 3;
