//! How one relay is shared among destinations, on a paused clock.

use std::{
    collections::HashMap,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::time::{Instant, sleep};
use tower_steady::{
    Effect,
    outbox::{Delivery, Outbox, Relay},
};

use crate::{model::Model, support::*};

/// When each attempt began: by destination, the entry's number and the time.
#[derive(Clone, Default)]
struct Attempts(Arc<Mutex<HashMap<String, Starts>>>);

type Starts = Vec<(i64, Instant)>;

impl Attempts {
    fn relay<F: Future<Output = Effect> + Send + 'static>(
        &self,
        outbox: &Outbox<()>,
        answer: impl Fn(Delivery, i64) -> F + Send + Sync + 'static,
    ) -> Relay {
        let attempts = self.clone();
        outbox.relay_with(move |delivery, number| {
            attempts.note(&delivery, number);
            answer(delivery, number)
        })
    }

    fn note(&self, delivery: &Delivery, number: i64) {
        let mut all = self.0.lock().unwrap();
        all.entry(delivery.destination.clone()).or_default().push((number, Instant::now()));
    }

    fn to(&self, destination: &str) -> Starts {
        self.0.lock().unwrap().get(destination).cloned().unwrap_or_default()
    }
}

fn outbox() -> (Outbox<()>, Attempts) {
    (Outbox::new(Model::default(), "hooks", DAY).unwrap(), Attempts::default())
}

fn distant_outbox() -> (Outbox<()>, Attempts) {
    (Outbox::new(Model::distant(), "hooks", DAY).unwrap(), Attempts::default())
}

async fn add(outbox: &Outbox<()>, destination: &str, numbers: std::ops::Range<i64>) {
    for number in numbers {
        outbox.entry(&number).to(destination).add(&mut ()).await.unwrap();
    }
}

/// A destination's name says how it behaves. A healthy one fails each entry once.
async fn by_name(delivery: Delivery, _: i64) -> Effect {
    sleep(ms(20)).await;
    match delivery.destination.split(' ').next().unwrap() {
        "hung" => pending().await,
        "dead" => Effect::NotSent,
        "healthy" if delivery.attempt == 1 => Effect::Unknown,
        _ => Effect::Succeeded,
    }
}

#[tokio::test(start_paused = true)]
async fn no_mix_of_hung_dead_and_busy_destinations_delays_a_healthy_one() {
    for seed in 0..4 {
        let (mut random, (outbox, attempts)) = (Xoshiro256PlusPlus::seed_from_u64(seed), outbox());
        let outbox = outbox.total_concurrency(128).unwrap();
        add(&outbox, "busy", 0..1000).await;
        for number in 0..random.random_range(40..80) {
            add(&outbox, &format!("hung {number}"), 0..random.random_range(1..6)).await;
        }
        for number in 0..random.random_range(1..4) {
            add(&outbox, &format!("dead {number}"), 0..random.random_range(1..300)).await;
        }
        let relay = attempts.relay(&outbox, by_name);
        let mut added = Vec::new();
        for number in 0..20 {
            sleep(ms(random.random_range(0..100))).await;
            add(&outbox, &format!("healthy {number}"), 0..1).await;
            added.push(Instant::now());
        }
        sleep(2 * SECOND).await;
        for (number, added) in added.into_iter().enumerate() {
            let times = attempts.to(&format!("healthy {number}"));
            let waits = Vec::from_iter(times.iter().map(|it| it.1 - added));
            // The model wakes no relay, so an entry and its retry may each wait for a poll.
            assert!(
                waits.len() == 2 && waits[0] < ms(300) && waits[1] < ms(1100),
                "{seed}: {waits:?}"
            );
        }
        relay.drain(SECOND).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_destination_earns_its_concurrency_by_succeeding() {
    let (outbox, attempts) = outbox();
    add(&outbox, "hung", 0..100).await;
    add(&outbox, "busy", 0..200).await;
    let _relay = attempts.relay(&outbox.concurrency(8).unwrap(), by_name);
    sleep(SECOND).await;
    let starts = attempts.to("busy");
    let running_at = |at| starts.iter().filter(|it| (it.1..it.1 + ms(20)).contains(&at)).count();
    assert_eq!(starts.iter().map(|it| running_at(it.1)).max(), Some(8));
    assert_eq!((starts.len(), attempts.to("hung").len()), (200, 2));
}

#[tokio::test(start_paused = true)]
async fn a_destination_that_is_down_is_only_probed_and_catches_up_when_it_is_back() {
    let ((outbox, attempts), back) = (outbox(), Instant::now() + 120 * SECOND);
    add(&outbox, "a", 0..300).await;
    let answer = move |_, _| async move {
        if Instant::now() < back { Effect::NotApplied } else { Effect::Succeeded }
    };
    let _relay = attempts.relay(&outbox, answer);
    sleep(120 * SECOND).await;
    assert!((15..30).contains(&attempts.to("a").len()), "{}", attempts.to("a").len());
    sleep(12 * SECOND).await;
    assert_eq!(waiting(&outbox).await, 0);
}

#[tokio::test(start_paused = true)]
async fn among_entries_with_no_destination_old_failures_yield_to_new_entries_and_their_retries() {
    for dead_ones_hang in [false, true] {
        let (outbox, attempts) = outbox();
        add(&outbox, "", 0..500).await;
        let _relay = attempts.relay(&outbox, move |delivery, number| async move {
            match (number, delivery.attempt) {
                (..500, 2..) if dead_ones_hang => pending().await,
                (..500, _) => Effect::NotSent,
                (_, 1) if !dead_ones_hang => Effect::Unknown,
                _ => Effect::Succeeded,
            }
        });
        sleep(5 * SECOND).await;
        add(&outbox, "", 500..520).await;
        sleep(ms(1500)).await;
        assert_eq!(waiting(&outbox).await, 500, "{dead_ones_hang}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_pauses_its_destination_on_every_relay_and_no_other() {
    let (outbox, attempts) = outbox();
    let limited = async |delivery: Delivery, number| {
        if (number, delivery.attempt) != (0, 1) {
            return Effect::Succeeded;
        }
        delivery.retry_after(120 * SECOND);
        Effect::NotApplied
    };
    let _relays = [attempts.relay(&outbox, limited), attempts.relay(&outbox, limited)];
    for numbers in [0..1, 1..3] {
        add(&outbox, "a", numbers.clone()).await;
        add(&outbox, "", numbers).await;
        sleep(59 * SECOND).await;
    }
    add(&outbox, "b", 1..2).await;
    sleep(SECOND).await;
    assert_eq!(["a", "", "b"].map(|name| attempts.to(name).len()), [1, 3, 1]);
    sleep(2 * SECOND).await;
    assert_eq!(waiting(&outbox).await, 0);
}

#[tokio::test(start_paused = true)]
async fn more_destinations_than_one_search_reads_all_get_a_turn() {
    let (outbox, attempts) = outbox();
    for number in 0..4500 {
        add(&outbox, &format!("paused {number}"), 0..1).await;
        outbox
            .backlog()
            .destination(format!("paused {number}"))
            .pause(Duration::MAX)
            .await
            .unwrap();
    }
    add(&outbox, "z", 0..1).await;
    attempts.relay(&outbox, by_name).drain(DAY).await;
    assert_eq!((attempts.to("z").len(), waiting(&outbox).await), (1, 4500));
}

#[tokio::test(start_paused = true)]
async fn delayed_entries_that_fall_due_together_hold_up_no_retry() {
    let (outbox, attempts) = distant_outbox();
    outbox.backlog().destination("campaign").pause(DAY).await.unwrap();
    for number in 0..8000 {
        outbox.entry(&number).to("campaign").after(ms(100)).add(&mut ()).await.unwrap();
    }
    add(&outbox, "healthy", 0..1).await;
    let _relay = attempts.relay(&outbox, by_name);
    sleep(ms(1200)).await;
    assert_eq!(attempts.to("healthy").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn hundreds_of_destinations_that_ask_for_a_pause_at_once_hold_up_no_other() {
    let (outbox, attempts) = distant_outbox();
    for number in 0..400 {
        add(&outbox, &format!("limited {number}"), 0..1).await;
    }
    let _relay = attempts.relay(&outbox, async |delivery, _| {
        delivery.retry_after(120 * SECOND);
        Effect::NotApplied
    });
    sleep(SECOND).await;
    add(&outbox, "other", 0..1).await;
    sleep(SECOND).await;
    assert_eq!(["limited 7", "other"].map(|name| attempts.to(name).len()), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn large_payloads_for_hundreds_of_destinations_are_delivered_and_hold_up_no_small_one() {
    let ((outbox, attempts), large) = (distant_outbox(), "x".repeat(40_000));
    for number in 0..300 {
        outbox.entry(&large).to(number).add(&mut ()).await.unwrap();
    }
    outbox.entry("").to("small").add(&mut ()).await.unwrap();
    let seen = attempts.clone();
    let _relay = outbox.relay_with(move |delivery, payload: String| {
        seen.note(&delivery, payload.len() as i64);
        async { Effect::Succeeded }
    });
    sleep(2 * SECOND).await;
    assert_eq!(attempts.to("small").len(), 1);
    sleep(10 * SECOND).await;
    assert!((0..300).all(|number| matches!(attempts.to(&number.to_string())[..], [(40_000, _)])));
}

#[tokio::test(start_paused = true)]
async fn counting_one_destinations_backlog_does_not_delay_adding_for_another() {
    let (outbox, _) = distant_outbox();
    add(&outbox, "flooded", 0..4000).await;
    for _ in 0..3 {
        sleep(20 * SECOND).await;
        let start = Instant::now();
        add(&outbox, "other", 0..1).await;
        assert_eq!(start.elapsed(), ms(0));
    }
}

#[tokio::test(start_paused = true)]
async fn what_a_crashed_relay_left_in_doubt_does_not_count_against_its_destination() {
    let (model, attempts) = (Model::default(), Attempts::default());
    let outbox = Outbox::new(model.clone(), "hooks", ms(0)).unwrap();
    add(&outbox, "a", 0..60).await;
    let hang_later =
        async |_, number| if number < 30 { Effect::Succeeded } else { pending().await };
    let (doomed, crash) = model.until_crash();
    let _dead =
        Attempts::default().relay(&Outbox::new(doomed, "hooks", ms(0)).unwrap(), hang_later);
    sleep(SECOND).await;
    crash();
    let _relay = attempts.relay(&outbox, by_name);
    sleep(12 * SECOND).await;
    add(&outbox, "a", 60..61).await;
    sleep(ms(300)).await;
    assert_eq!((attempts.to("a").len(), set_aside(&outbox).await.len()), (1, 30));
}

#[tokio::test(start_paused = true)]
async fn a_destination_that_limits_its_rate_without_saying_how_gets_about_half_of_what_it_allows() {
    // It allows 20 in any second, so the entries need 20 s.
    for ordering_keys in [40, 400] {
        let ((outbox, attempts), accepted) = (outbox(), Mutex::new(Vec::<Instant>::new()));
        for number in 0..400_i64 {
            let entry = outbox.entry(&number).ordered_by((number % ordering_keys).to_string());
            entry.to("a").add(&mut ()).await.unwrap();
        }
        let start = Instant::now();
        let _relay = attempts.relay(&outbox, move |_, _| {
            let mut accepted = accepted.lock().unwrap();
            accepted.retain(|at| at.elapsed() < SECOND);
            let is_allowed = accepted.len() < 20;
            accepted.extend(is_allowed.then(Instant::now));
            sleep(ms(5))
                .map(move |()| if is_allowed { Effect::Succeeded } else { Effect::NotApplied })
        });
        until(async || waiting(&outbox).await == 0).await;
        assert!(start.elapsed() < 45 * SECOND, "{ordering_keys}: {:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn entries_that_always_fail_do_not_delay_their_destinations_new_ones() {
    let (outbox, attempts) = outbox();
    add(&outbox, "a", 0..8).await;
    let answer = async |_, number| if number < 8 { Effect::Unknown } else { Effect::Succeeded };
    let _relay = attempts.relay(&outbox, answer);
    for number in 8..20 {
        sleep(37 * SECOND).await;
        add(&outbox, "a", number..number + 1).await;
        sleep(ms(300)).await;
        assert_eq!(waiting(&outbox).await, 8, "{number}");
    }
}
