use std::io::ErrorKind;

use tower_steady_core::{Error, Verdict};

/// Judges sqlx's errors from PostgreSQL and SQLite, for work that is **one whole transaction**,
/// from `begin` to `commit`.
///
/// | Error | Verdict |
/// |---|---|
/// | Serialization failure, deadlock, lock timeout, SQLite busy | Nothing applied: run it again |
/// | No connection to be had | Not sent: run it again |
/// | Any other from the database, or no row | Refused |
/// | A lost connection, as during `COMMIT` | Unknown: run again only if keyed or repeatable |
/// | Any other of sqlx's | Unknown, and final |
///
/// ```
/// # use tower_steady_core::{Effect, Error};
/// # use tower_steady_store::classify_sqlx;
/// let lost = sqlx::Error::Io(std::io::ErrorKind::ConnectionReset.into());
/// assert_eq!(classify_sqlx(&Error::new(lost)).unwrap().effect, Effect::Unknown);
/// ```
pub fn classify_sqlx(error: &Error) -> Option<Verdict> {
    Some(match error.find::<sqlx::Error>()? {
        sqlx::Error::Database(error) => by_code(&error.code().unwrap_or_default()),
        sqlx::Error::PoolTimedOut => Verdict::not_sent().throttled(),
        sqlx::Error::PoolClosed | sqlx::Error::Configuration(_) => Verdict::not_sent(),
        sqlx::Error::Io(io) if io.kind() == ErrorKind::ConnectionRefused => {
            Verdict::not_sent().transient()
        }
        sqlx::Error::Io(_) => Verdict::unknown().transient(),
        sqlx::Error::RowNotFound => Verdict::refused(),
        _ => Verdict::unknown(),
    })
}

/// PostgreSQL's codes have five characters. SQLite's are shorter numbers, with the kind of error
/// in the low byte.
fn by_code(code: &str) -> Verdict {
    const BUSY: u8 = 5;
    const LOCKED: u8 = 6;
    const IO_ERROR: u8 = 10;
    match code {
        "40001" | "40P01" | "55P03" => Verdict::not_applied().transient(),
        "53300" | "57P03" => Verdict::not_sent().throttled(),
        "40003" => Verdict::unknown().transient(),
        _ if code.len() != 5 => match code.parse().map(|number: u16| number as u8) {
            Ok(BUSY | LOCKED) => Verdict::not_applied().transient(),
            Ok(IO_ERROR) | Err(_) => Verdict::unknown(),
            Ok(_) => Verdict::refused(),
        },
        _ if crate::sql::is_going_away(code) => Verdict::unknown().transient(),
        _ => Verdict::refused(),
    }
}
