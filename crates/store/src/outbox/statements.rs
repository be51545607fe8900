//! The outbox's statements. The migrations explain their columns.
//!
//! Each takes the outbox's name as `$1`. A batch is one JSON text, so a driver binds only integers,
//! texts and bytes.

use tower_steady_outbox::store::SMALL_PAYLOAD;

use crate::{sql::statement, values::Sql};

/// The rows in one page of a listing. They are few, since each may have 2 MiB of payload.
const PAGE: usize = 32;

/// The columns of a row, apart from the last, which is its payload.
const COLUMNS: &str = "id, key, destination, ordering, label, trace, added_at, \
    CAST(state AS bigint), token, attempts, reason, due_at, claimed_at, doubted_at, expires_at, \
    abandoned";

/// The integer columns that an update sets. In its batch they follow the fence and the key.
const UPDATED: [&str; 9] = [
    "state",
    "token",
    "attempts",
    "reason",
    "due_at",
    "claimed_at",
    "doubted_at",
    "expires_at",
    "abandoned",
];

/// The index, the condition and the order of each `Queue`.
const QUEUES: [(&str, &str, &str); 2] = [
    ("steady_outbox_new", "state = 2 AND attempts = 0", "id + 0"),
    ("steady_outbox_repeats", "state = 2 AND attempts > 0", "attempts, id DESC"),
];

/// The index, the condition and the time of each kind of row that can be due.
const DUE: [(&str, &str, &str); 3] = [
    ("steady_outbox_due", "state = 1", "due_at"),
    ("steady_outbox_due", "state = 4", "due_at"),
    ("steady_outbox_expiry", "state IN (2, 3)", "expires_at"),
];

pub(crate) struct Statements {
    /// Takes the values of `new_entry`. A `WHERE` may follow.
    pub(crate) insert: Sql,
    /// Counts each destination.
    pub(super) stats: Sql,
    /// Takes a destination.
    pub(super) destination_stats: Sql,
    /// By `Filter`. Takes the id to start after. Ends each row with the time.
    pub(super) list: [Sql; 2],
    /// As `list`, and also takes a destination.
    pub(super) destination_list: [Sql; 2],
    /// Takes an array of ids.
    pub(super) rows: Sql,
    /// Takes the time and a limit.
    pub(super) due: Sql,
    /// By `Queue`. Takes the name to start from, and a limit.
    pub(super) destinations: [Sql; 2],
    /// By `Queue`. Takes an object of limits by destination, the largest of them, and the time.
    pub(super) ready: [Sql; 2],
    /// Takes an array of ids.
    pub(super) payloads: Sql,
    /// Takes an array of ids. A database with one writer needs none.
    pub(super) behind_uncommitted: Option<Sql>,
    /// Takes an array of orderings.
    pub(super) firsts: Sql,
    /// Takes an object by id of arrays: the fence, the key, and the values of [`UPDATED`].
    pub(super) update: Sql,
    /// Takes an object of keys by id.
    pub(super) delete: Sql,
    /// Takes an array of destinations.
    pub(super) pauses: Sql,
    /// Takes an object of times by destination.
    pub(super) pause: Sql,
}

/// What the databases spell differently.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "each variant is used under one feature")]
pub(crate) enum Dialect<'a> {
    /// With its schema, as a quoted identifier.
    Postgres(&'a str),
    Sqlite,
}

impl Statements {
    /// `now` is the expression for the time.
    pub(crate) fn new(dialect: Dialect<'_>, now: &str) -> Self {
        let (table, pauses) = (dialect.name("steady_outbox"), dialect.name("steady_outbox_pauses"));
        let select = format!("SELECT {COLUMNS}, CAST(NULL AS bytea) FROM");
        let items = dialect.items();
        let [waiting, set_aside] = ["state > 0", "state = 0"].map(|which| {
            format!(
                "count(*) FILTER (WHERE {which}), \
                 coalesce({now} - min(added_at) FILTER (WHERE {which}), 0)"
            )
        });
        let count = format!("SELECT destination, {waiting}, {set_aside} FROM");
        let list = format!("SELECT {COLUMNS}, payload, {now} FROM");
        let of_destination = |name: &str| {
            let table = dialect.table_by("steady_outbox_destination");
            format!("{table} WHERE outbox = $1 AND destination || '' = {name}")
        };
        // `outbox || ''` matches no index, which keeps a query to the primary key.
        let listed =
            ["outbox = $1 AND state = 0 AND due_at = 0", "outbox || '' = $1 AND state > 0"];
        let with_ids = format!(
            "{table} WHERE outbox || '' = $1 AND {}",
            dialect.is_in("id", &format!("SELECT CAST(value AS bigint) FROM {items}"))
        );
        let due = DUE.map(|(index, states, time)| {
            format!(
                "SELECT * FROM ({select} {} WHERE outbox = $1 AND {states} AND {time} <= $2 \
                 ORDER BY {time} LIMIT $3) AS due",
                dialect.table_by(index)
            )
        });
        let first = format!(
            "SELECT (SELECT id FROM {} WHERE ordering = value ORDER BY attempts = 0, id LIMIT 1) \
             FROM {items}",
            dialect.table_by("steady_outbox_first")
        );
        Self {
            insert: statement(format!(
                "INSERT INTO {table} (outbox, key, destination, ordering, label, trace, payload, \
                     state, added_at, due_at, expires_at) \
                 SELECT $1, $2, $3, $4, $5, $6, $7, $8, {now} + $9, {now} + $9, {now} + $9 + $10"
            )),
            stats: statement(format!("{count} {table} WHERE outbox = $1 GROUP BY destination")),
            destination_stats: statement(format!(
                "{count} (SELECT destination, state, added_at FROM {} ORDER BY id + 0) AS own \
                 GROUP BY destination",
                of_destination("$2")
            )),
            list: listed.map(|which| {
                statement(format!(
                    "{list} {table} WHERE {which} AND id > $2 ORDER BY id LIMIT {PAGE}"
                ))
            }),
            destination_list: ["state = 0", "state > 0"].map(|which| {
                statement(format!(
                    "{list} {} AND {which} AND id + 0 > $2 ORDER BY id + 0 LIMIT {PAGE}",
                    of_destination("$3")
                ))
            }),
            rows: statement(format!("{select} {with_ids}")),
            payloads: statement(format!("SELECT id, payload FROM {with_ids}")),
            due: statement(due.join(" UNION ALL ")),
            destinations: QUEUES.map(|queue| statement(dialect.destinations(queue))),
            ready: QUEUES.map(|queue| statement(dialect.ready(queue))),
            behind_uncommitted: dialect.behind_uncommitted().map(statement),
            firsts: statement(format!("{select} {table} WHERE {}", dialect.is_in("id", &first))),
            update: statement(dialect.update()),
            delete: statement(dialect.delete()),
            pauses: statement(format!(
                "SELECT destination, until FROM {pauses} WHERE outbox = $1 AND {}",
                dialect.is_in("destination", &format!("SELECT value FROM {items}"))
            )),
            // Without a `WHERE`, SQLite would read `ON` as part of a join.
            pause: statement(format!(
                "INSERT INTO {pauses} SELECT $1, key, CAST(value AS bigint) FROM {} WHERE true \
                 ON CONFLICT (outbox, destination) DO UPDATE SET until = excluded.until",
                dialect.members()
            )),
        }
    }
}

impl Dialect<'_> {
    fn name(self, name: &str) -> String {
        match self {
            Self::Postgres(schema) => format!("{schema}.{name}"),
            Self::Sqlite => name.into(),
        }
    }

    /// The table, to be read by `index`. PostgreSQL has no index hints, so there the query's `ORDER
    /// BY` selects the index.
    fn table_by(self, index: &str) -> String {
        match self {
            Self::Postgres(_) => self.name("steady_outbox"),
            Self::Sqlite => format!("steady_outbox INDEXED BY {index}"),
        }
    }

    /// The items of the JSON array in `$2`, as the column `value`.
    fn items(self) -> &'static str {
        match self {
            Self::Postgres(_) => "jsonb_array_elements_text($2::jsonb) AS items (value)",
            Self::Sqlite => "json_each($2)",
        }
    }

    /// The members of the JSON object in `$2`, as the columns `key` and `value`.
    fn members(self) -> &'static str {
        match self {
            Self::Postgres(_) => "jsonb_each_text($2::jsonb)",
            Self::Sqlite => "json_each($2)",
        }
    }

    /// PostgreSQL might plan `IN` as a join that reads the whole table, if the table was lately
    /// empty.
    fn is_in(self, column: &str, query: &str) -> String {
        match self {
            Self::Postgres(_) => format!("{column} = ANY (ARRAY({query}))"),
            Self::Sqlite => format!("{column} IN ({query})"),
        }
    }

    /// Steps through the index from each destination to the next.
    fn destinations(self, (index, queued, _): (&str, &str, &str)) -> String {
        let table = self.table_by(index);
        let next = |bound| {
            format!(
                "(SELECT destination FROM {table} WHERE outbox = $1 AND {queued} \
                 AND destination {bound} ORDER BY destination LIMIT 1)"
            )
        };
        format!(
            "WITH RECURSIVE found (name) AS (SELECT {} \
                 UNION ALL SELECT {} FROM found WHERE name IS NOT NULL) \
             SELECT name FROM found WHERE name IS NOT NULL LIMIT $3",
            next(">= $2"),
            next("> name"),
        )
    }

    fn ready(self, (index, queued, order): (&str, &str, &str)) -> String {
        let (table, pauses) = (self.table_by(index), self.name("steady_outbox_pauses"));
        let front = format!(
            "FROM {table} WHERE outbox = $1 AND destination = name AND {queued} ORDER BY {order}"
        );
        let small = format!("CASE WHEN length(payload) <= {SMALL_PAYLOAD} THEN payload END");
        let is_open = format!(
            "coalesce((SELECT until FROM {pauses} WHERE outbox = $1 AND destination = name), 0) <= $4"
        );
        match self {
            Self::Postgres(_) => format!(
                "SELECT front.* FROM jsonb_each_text($2::jsonb) AS asked (name, most), \
                 LATERAL (SELECT {COLUMNS}, {small} {front} LIMIT most::bigint) AS front \
                 WHERE {is_open}"
            ),
            // SQLite's `LIMIT` cannot be a column.
            Self::Sqlite => format!(
                "SELECT {COLUMNS}, {small} \
                 FROM (SELECT key AS name, value AS most FROM json_each($2) WHERE {is_open}) \
                 CROSS JOIN steady_outbox WHERE id IN (SELECT id FROM ( \
                     SELECT id, row_number() OVER (ORDER BY {order}) AS place \
                     FROM (SELECT id, attempts {front} LIMIT $3)) WHERE place <= most)"
            ),
        }
    }

    /// Reads the locks of `steady_outbox_announce`. Ids are compared by their low 32 bits.
    fn behind_uncommitted(self) -> Option<String> {
        let Self::Postgres(schema) = self else { return None };
        Some(format!(
            "WITH open AS MATERIALIZED ( \
                 SELECT classid::int AS scope, objid::bigint AS first FROM pg_locks \
                 WHERE locktype = 'advisory' AND objsubid = 2 AND mode = 'ShareLock' AND database = \
                     (SELECT oid FROM pg_database WHERE datname = current_database())) \
             SELECT id FROM {schema}.steady_outbox WHERE EXISTS (SELECT FROM open) AND {} AND EXISTS ( \
                 SELECT FROM open WHERE (id - first) & 4294967295 BETWEEN 1 AND 2147483647 AND scope = \
                     ANY ({schema}.steady_outbox_scopes(steady_outbox.tableoid, outbox, destination, ordering)))",
            self.is_in("id", &format!("SELECT value::bigint FROM {}", self.items()))
        ))
    }

    fn update(self) -> String {
        let field = |place: usize| match self {
            Self::Postgres(_) => format!("({BATCH} -> id::text ->> {place})"),
            Self::Sqlite => format!("(value ->> {place})"),
        };
        let set = UPDATED.iter().zip(2..);
        let set =
            set.map(|(column, place)| format!(", {column} = CAST({} AS bigint)", field(place)));
        let set = format!("key = {}{}", field(1), set.collect::<String>());
        let fenced = format!("token = CAST({} AS bigint)", field(0));
        match self {
            Self::Postgres(schema) => format!(
                "{WITH_BATCH} UPDATE {schema}.steady_outbox SET {set} WHERE {IN_BATCH} AND {fenced}"
            ),
            Self::Sqlite => format!(
                "UPDATE steady_outbox SET {set} \
                 FROM (SELECT CAST(key AS bigint) AS wanted, value FROM json_each($2)) \
                 WHERE id = wanted AND {fenced}"
            ),
        }
    }

    fn delete(self) -> String {
        match self {
            Self::Postgres(schema) => format!(
                "{WITH_BATCH} DELETE FROM {schema}.steady_outbox \
                 WHERE {IN_BATCH} AND key = {BATCH} ->> id::text"
            ),
            Self::Sqlite => "DELETE FROM steady_outbox WHERE id IN (SELECT entry.id \
                FROM json_each($2) AS item CROSS JOIN steady_outbox AS entry \
                WHERE entry.id = CAST(item.key AS bigint) AND entry.key = item.value)"
                .into(),
        }
    }
}

/// On PostgreSQL each row looks itself up in its batch, so the planner has no join to get wrong.
const WITH_BATCH: &str = "WITH input AS MATERIALIZED (SELECT $2::jsonb AS batch)";
const BATCH: &str = "(SELECT batch FROM input)";
const IN_BATCH: &str = "id = ANY (ARRAY(SELECT jsonb_object_keys(batch)::bigint FROM input))";
