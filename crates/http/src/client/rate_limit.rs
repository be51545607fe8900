//! When a spent rate limit resets, in the IETF's words and the older ones.

use std::time::{Duration, SystemTime};

use http::StatusCode;

use super::rules::Reply;
use tower_steady_wire::headers::parse_decimal;

/// The headers that give a limit's remainder and its reset.
const PAIRS: [(&str, &str); 3] = [
    ("ratelimit-remaining", "ratelimit-reset"),
    ("x-ratelimit-remaining", "x-ratelimit-reset"),
    ("x-rate-limit-remaining", "x-rate-limit-reset"),
];

/// A reset of this many seconds is an epoch time (September 2001), since no window is that long.
const EPOCH_FROM: Duration = Duration::from_secs(1_000_000_000);

/// The wait until every spent limit has reset. Many servers describe their limits on each
/// response, so one that has room left is no hint. `until` gives the wait for an epoch time.
pub(super) fn reset(reply: Reply<'_>, until: impl Fn(SystemTime) -> Duration) -> Option<Duration> {
    let lines = |name| reply.headers.get_all(name).into_iter().filter_map(|it| it.to_str().ok());
    let first = |name| lines(name).next()?.split(',').next();
    let pairs = PAIRS.into_iter().map(|(remaining, reset)| (first(remaining), first(reset)));
    // `"burst";r=0;t=5, "daily";r=90;t=600`, or in earlier drafts `limit=9, remaining=0, reset=5`.
    let items = lines("ratelimit").flat_map(|line| line.split(','));
    let items = items.map(|item| (field(item, "r"), field(item, "t")));
    let older = lines("ratelimit").map(|line| (field(line, "remaining"), field(line, "reset")));

    let waits = pairs.chain(items).chain(older).filter_map(|(remaining, reset)| {
        let is_spent = match remaining {
            Some(count) => count.trim().parse::<f64>().ok()? < 1.0,
            None => reply.status == StatusCode::TOO_MANY_REQUESTS,
        };
        wait(reset.filter(|_| is_spent)?, &until)
    });
    waits.max()
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.split([',', ';']).find_map(|field| field.trim().strip_prefix(name)?.strip_prefix('='))
}

/// Reads a count of seconds, or an epoch time in seconds or milliseconds.
fn wait(text: &str, until: impl Fn(SystemTime) -> Duration) -> Option<Duration> {
    let since_epoch = match parse_decimal(text.trim(), Duration::from_secs(1))? {
        seconds if seconds < EPOCH_FROM => return Some(seconds),
        seconds if seconds < EPOCH_FROM * 1000 => seconds,
        millis => millis / 1000,
    };
    let then = SystemTime::UNIX_EPOCH.checked_add(since_epoch);
    Some(then.map_or(Duration::MAX, until))
}
