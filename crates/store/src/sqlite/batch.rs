//! A batch of writes as one transaction, sent to the connection's thread in one piece.

use std::{collections::HashMap, sync::LazyLock};

use sqlx::Row;
use tower_steady_dedupe::{
    StoreError,
    store::{BatchWriter, Write, Written, async_trait},
};

use super::{NOW, Writer, values::failed};
use crate::{
    format::{VERSION, damaged},
    sql::{columns, record, statement},
    values::{Sql, bind},
};

/// Takes the claims, the replacements and the deletions as three JSON arrays of [`to_json`]. It
/// returns the id of each write that it applied, and then the records of the claims' keys.
static WRITE: LazyLock<Sql> = LazyLock::new(|| {
    let [claims, replacements, deletions] = [1, 2, 3].map(|parameter| {
        format!(
            "(SELECT unhex(value->>0) AS w_id, value->>1 AS w_fence, value->>2 AS w_lapsed, \
             value->>3 AS w_state, value->>4 AS w_token, {NOW} + (value->>5) AS w_expiry, \
             unhex(value->>6) AS w_fingerprint, unhex(value->>7) AS w_data, \
             CAST(unhex(value->>8) AS TEXT) AS w_namespace, unhex(value->>9) AS w_scope, \
             CAST(unhex(value->>10) AS TEXT) AS w_key FROM json_each(${parameter}))"
        )
    });
    let passes = format!("id = w_id AND token = w_fence AND (NOT w_lapsed OR expires_at <= {NOW})");
    let columns = columns(NOW);
    statement(format!(
        "BEGIN IMMEDIATE; \
         INSERT INTO steady_records SELECT w_id, {VERSION}, w_state, w_token, {NOW}, w_expiry, \
             w_fingerprint, w_namespace, w_scope, w_key, w_data FROM {claims} WHERE true \
         ON CONFLICT (id) DO UPDATE SET version = {VERSION}, state = excluded.state, \
             token = excluded.token, created_at = excluded.created_at, \
             expires_at = excluded.expires_at, fingerprint = excluded.fingerprint, \
             data = excluded.data \
         WHERE steady_records.state <> 0 AND steady_records.expires_at <= {NOW} RETURNING id; \
         UPDATE steady_records SET version = {VERSION}, state = w_state, token = w_token, \
             expires_at = w_expiry, fingerprint = w_fingerprint, data = w_data \
         FROM {replacements} WHERE {passes} RETURNING id; \
         DELETE FROM steady_records \
         WHERE id IN (SELECT id FROM {deletions} CROSS JOIN steady_records WHERE {passes}) \
         RETURNING id; \
         SELECT {columns}, id FROM {claims} CROSS JOIN steady_records WHERE id = w_id; \
         COMMIT"
    ))
});

/// An array of numbers and hexadecimal strings, so nothing in it needs escaping.
fn to_json(write: &Write) -> String {
    let (fence, lapsed) =
        write.fence().map_or((0, false), |it| (it.token.cast_signed(), it.lapsed));
    let mut json = format!(r#"["{}",{fence},{lapsed}"#, hex::encode(write.id.digest()));
    if let Some(record) = write.record() {
        let (id, key) = (&write.id, write.id.key());
        let (state, token) = (record.state as u8, record.token.cast_signed());
        json += &format!(",{state},{token},{}", record.ttl_millis());
        let names = [id.namespace().as_bytes(), id.scope(), key.as_bytes()];
        for bytes in [&record.fingerprint.0[..], &record.data].into_iter().chain(names) {
            // Not `hex::encode`, which goes a character at a time, and is slow for a long reply or
            // call log.
            let mut digits = vec![0; 2 * bytes.len()];
            hex::encode_to_slice(bytes, &mut digits).expect("there are two digits for each byte");
            json.extend([",\"", str::from_utf8(&digits).expect("digits are ASCII"), "\""]);
        }
    }
    json + "]"
}

#[async_trait]
impl BatchWriter for Writer<'_> {
    async fn write(
        self: Box<Self>,
        writes: &[Write],
    ) -> Result<Vec<Result<Written, StoreError>>, StoreError> {
        let mut kinds = [Vec::new(), Vec::new(), Vec::new()];
        for write in writes {
            let kind = write.fence().map_or(0, |_| write.record().map_or(2, |_| 1));
            kinds[kind].push(to_json(write));
        }
        let query = kinds.iter().fold(bind::<sqlx::Sqlite>(&WRITE, &[]), |query, writes| {
            query.bind(format!("[{}]", writes.join(",")))
        });
        let rows = self.fetch(query).await?;
        let mut results = HashMap::new();
        for row in &rows {
            let id: &[u8] = row.try_get("id").map_err(failed)?;
            results.entry(id).or_insert_with(|| match row.len() {
                1 => Ok(Written::Applied),
                _ => record(row).map(Written::Found),
            });
        }
        let results = writes.iter().map(|write| {
            let unapplied = || write.fence().map(|_| Written::Fenced).ok_or_else(damaged);
            results.remove(&write.id.digest()[..]).unwrap_or_else(unapplied)
        });
        Ok(results.collect())
    }
}
