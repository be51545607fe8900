//! The pacer on generated arrivals, cancellations, pauses and stalls.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tower_steady_internal::{Deadline, DeadlineKind};

use super::{
    pacer::{MAX_KEYS, MAX_WAITING, QueuePosition},
    *,
};

const KEY: RateLimitKey = RateLimitKey(0);

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn pacer(interval: u64, burst: u32) -> Pacer {
    Pacer::new(Rate { interval: ms(interval), burst })
}

/// Asks for a turn, and takes it if it has come.
fn go(pacer: &mut Pacer, place: &mut QueuePosition, limit: WaitLimit, now: Timestamp) -> Turn {
    let turn = pacer.ask(place, limit, now, Waker::noop());
    assert_eq!(turn == Turn::Now, turn == Turn::Now && pacer.take(place, now));
    turn
}

fn new_call(pacer: &mut Pacer, key: u64, now: Timestamp) -> Turn {
    go(
        pacer,
        &mut QueuePosition { key: RateLimitKey(key), ticket: None },
        WaitLimit::default(),
        now,
    )
}

enum Event {
    Attempt(QueuePosition, WaitLimit),
    Pause(Duration),
}

#[test]
fn whatever_happens_the_rate_and_the_pauses_are_kept_and_every_call_gets_an_answer() {
    for seed in 0..200 {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (interval, burst) = (rng.random_range(1..100), rng.random_range(1..5));
        let (mut pacer, start) = (pacer(interval, burst), Timestamp::now());
        let mut events = BTreeMap::new();
        for id in 0..300 {
            let at = start + ms(rng.random_range(0..200 * interval));
            let time = ms(rng.random_range(0..100 * interval));
            let deadline = Deadline::new(DeadlineKind::Dependency, at, time);
            let place = QueuePosition { key: KEY, ticket: None };
            let event = match rng.random_range(0..100) {
                0..2 => Event::Pause(ms(rng.random_range(0..20 * interval))),
                2..20 => Event::Attempt(
                    place,
                    WaitLimit { deadline: None, not_after: Some(deadline.at) },
                ),
                _ => Event::Attempt(place, WaitLimit { deadline: Some(deadline), not_after: None }),
            };
            events.insert((at, id), event);
        }

        let (mut now, mut paused_until, mut sent) = (start, start, Vec::new());
        while let Some(((at, id), mut event)) = events.pop_first() {
            let stall = if rng.random_bool(0.01) { ms(10 * interval) } else { Duration::ZERO };
            now = now.max(at) + stall;
            match &mut event {
                Event::Pause(wait) => {
                    pacer.pause(KEY, now, *wait);
                    paused_until = paused_until.max(now + *wait);
                }
                Event::Attempt(place, _) if rng.random_bool(0.05) => pacer.leave(place),
                // Its future is kept, and never polled again.
                Event::Attempt(..) if rng.random_bool(0.01) => {}
                Event::Attempt(place, limit) => match go(&mut pacer, place, *limit, now) {
                    Turn::Now => {
                        assert!(now >= paused_until, "seed {seed}");
                        sent.push(now);
                    }
                    Turn::WaitUntil(at) => {
                        assert!(at > now, "seed {seed}");
                        events.insert((at, id), event);
                    }
                    Turn::Refused(_) => assert_eq!(place.ticket, None),
                },
            }
        }
        assert!(sent.len() > 50, "seed {seed}: {}", sent.len());
        for (count, span) in (0..sent.len()).flat_map(|first| {
            let sent = &sent[first..];
            (1..).zip(sent.iter().map(|&last| last - sent[0]))
        }) {
            let allowed = (span + ms(10)).as_millis() as u64 / interval + u64::from(burst);
            assert!(count <= allowed, "seed {seed}: {count} in {span:?}");
        }
    }
}

#[test]
fn the_calls_that_wait_under_one_key_are_bounded_and_leave_room_for_another_keys() {
    let (mut pacer, now) = (pacer(100, 1), Timestamp::now());
    let refused = (0..).position(|_| matches!(new_call(&mut pacer, 0, now), Turn::Refused(_)));
    assert_eq!(refused, Some(MAX_WAITING + 1));
    let others = [1, 1].map(|key| new_call(&mut pacer, key, now));
    assert_eq!(others, [Turn::Now, Turn::WaitUntil(now + ms(100))]);
}

#[test]
fn keys_are_bounded_and_idle_keys_make_room() {
    let (mut pacer, now) = (pacer(100, 1), Timestamp::now());
    let is_full = |key| new_call(&mut pacer, key, now) == Turn::Refused(RateLimited::Full);
    assert_eq!((0..).position(is_full), Some(MAX_KEYS));
    assert_eq!(new_call(&mut pacer, u64::MAX, now + ms(1_000)), Turn::Now);
}

#[test]
fn a_pause_lasts_at_most_an_hour() {
    let (mut pacer, now) = (pacer(100, 1), Timestamp::now());
    pacer.pause(KEY, now, Duration::MAX);
    assert_eq!(new_call(&mut pacer, 0, now), Turn::WaitUntil(now + ms(3_600_000)));
}

#[test]
fn the_most_extreme_rates_neither_panic_nor_lose_their_burst() {
    let periods = [Duration::from_nanos(1), LONGEST_PERIOD];
    for (calls, period, burst) in [1, u32::MAX]
        .into_iter()
        .flat_map(|calls| periods.map(|period| (calls, period)))
        .flat_map(|(calls, period)| [3, u32::MAX].map(|burst| (calls, period, burst)))
    {
        let limit = RateLimit::new(calls, period).unwrap().with_burst(burst).unwrap();
        let now = Timestamp::now();
        limit.with_pacer(|pacer| {
            assert_eq!([0; 3].map(|key| new_call(pacer, key, now)), [Turn::Now; 3])
        });
        limit.set(&RateLimit::new(1, LONGEST_PERIOD).unwrap().with_burst(burst).unwrap()).unwrap();
    }
}
