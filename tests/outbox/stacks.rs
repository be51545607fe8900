//! What a relay and a journal learn from the stack that they send through, and what they hold it to.

use std::time::Duration;

use http::Request;
use tokio::time::sleep;
use tower::Layer;
use tower_steady::{
    Effect, IdempotencyKey, Policy,
    dedupe::MemoryStore,
    http::Body,
    journal::{Journal, judge},
    outbox::{Outbox, Relay, SetAsideReason, effect_of},
};
use tower_steady_test::{Fault, Mock, Reply};

use crate::{model::Model, support::*};

const HOUR: Duration = Duration::from_secs(3600);

fn post(key: Option<&IdempotencyKey>) -> Request<Body> {
    let keys =
        key.iter().fold(Request::post("/"), |it, key| it.header("idempotency-key", key.as_str()));
    keys.body(Body::empty()).unwrap()
}

fn policy(window: Option<Duration>) -> Policy {
    window.into_iter().fold(Policy::new("mail"), Policy::dedupe_window)
}

fn relay_through(outbox: &Outbox<()>, policy: Policy, server: &Mock) -> Relay {
    let client = policy.build().unwrap().layer(server.clone());
    outbox.relay(move |key, _: i64| {
        let sending = client.send(post(Some(&key)));
        async { effect_of(sending.await) }
    })
}

/// Relays one entry to `server` for `time`, and returns why it was set aside, if it was.
async fn relay(
    (outbox_window, policy): (Duration, Policy),
    destination: &str,
    server: &Mock,
    time: Duration,
) -> Option<SetAsideReason> {
    let outbox = Outbox::new(Model::default(), "mail", outbox_window).unwrap();
    outbox.entry(&1).to(destination).add(&mut ()).await.unwrap();
    let relay = relay_through(&outbox, policy, server);
    sleep(time).await;
    relay.drain(DAY).await;
    set_aside(&outbox).await.pop().and_then(|entry| entry.reason)
}

#[tokio::test(start_paused = true)]
async fn with_a_zero_window_a_keyed_stack_sends_once() {
    let server = Mock::new([Fault::DropReply]);
    let reason = relay((ms(0), policy(Some(DAY))), "", &server, 10 * SECOND).await;
    assert_eq!((server.seen().len(), reason), (1, Some(SetAsideReason::Unknown)));

    let server = Mock::new([Fault::DropReply]);
    let client = policy(Some(DAY)).build().unwrap().layer(server.clone());
    let (journal, key) =
        (Journal::new(MemoryStore::new(), "mail", ms(0)).unwrap(), IdempotencyKey::random());
    let sent = journal.send(&key, &1, async || judge(client.send(post(Some(&key))).await)).await;
    assert!(sent.unwrap().outcome.is_unknown() && server.seen().len() == 1);
}

#[tokio::test(start_paused = true)]
async fn the_outboxs_window_is_enough_for_a_write_under_the_entrys_key() {
    let server = Mock::new(vec![Fault::DropReply; 4]);
    let reason = relay((DAY, policy(None)), "", &server, 60 * SECOND).await;
    assert_eq!((server.seen().len(), reason), (5, None));
}

#[tokio::test(start_paused = true)]
async fn a_stacks_shorter_window_holds_across_deliveries() {
    let later = Reply::new(503).with_header("retry-after", "60");
    let server = Mock::new([Fault::ReplaceReply(later)]);
    let reason = relay((DAY, policy(Some(30 * SECOND))), "", &server, 90 * SECOND).await;
    assert_eq!((server.seen().len(), reason), (1, Some(SetAsideReason::Unknown)));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_until_a_retry_after_has_passed() {
    for destination in ["", "a"] {
        for (time, requests) in [(119 * SECOND, 1), (125 * SECOND, 2)] {
            let later = Reply::new(429).with_header("retry-after", "120");
            let server = Mock::new([Fault::ReplaceReply(later)]);
            let reason = relay((DAY, policy(None)), destination, &server, time).await;
            assert_eq!((server.seen().len(), reason), (requests, None), "{destination:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_is_unsafe_to_repeat_is_not_sent_after_a_send_in_doubt() {
    let (journal, key) =
        (Journal::new(MemoryStore::new(), "mail", HOUR).unwrap(), IdempotencyKey::random());
    journal.send(&key, &1, async || (Effect::Unknown, ())).await.unwrap();
    let server = Mock::new([]);
    let client = policy(None).build().unwrap().layer(server.clone());
    let sent = journal.send(&key, &1, async || judge(client.send(post(None)).await)).await;
    assert!(sent.unwrap().outcome.is_unknown() && server.seen().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_destination_is_paused_while_the_stack_itself_waits_for_a_retry_after() {
    let server = Mock::new([Fault::ReplaceReply(Reply::new(429).with_header("retry-after", "5"))]);
    let outbox = Outbox::new(Model::default(), "mail", DAY).unwrap();
    let _relay = relay_through(&outbox, policy(None), &server);
    for number in 0..4 {
        outbox.entry(&number).to("a").add(&mut ()).await.unwrap();
        sleep(SECOND).await;
    }
    assert_eq!(server.seen().len(), 1);
    sleep(3 * SECOND).await;
    assert_eq!((server.seen().len(), waiting(&outbox).await), (5, 0));
}

#[tokio::test(start_paused = true)]
async fn a_window_may_be_endless() {
    let server = Mock::new(vec![Fault::DropReply; 4]);
    assert_eq!(relay((Duration::MAX, policy(None)), "a", &server, 60 * SECOND).await, None);
    assert_eq!(server.seen().len(), 5);
}

/// Each delivery makes a keyed write to `shop`, then one with no key to `mail`, and then takes a second.
fn relay_two_writes(model: Model, shop: &Mock, mail: &Mock) -> Relay {
    let [shop, mail] =
        [shop, mail].map(|it| policy(None).max_attempts(1).build().unwrap().layer(it.clone()));
    Outbox::new(model, "mail", DAY).unwrap().relay(move |key, _: i64| {
        let (shop, mail) = (shop.clone(), mail.clone());
        async move {
            let effect = match effect_of(shop.send(post(Some(&key))).await) {
                Effect::Succeeded => effect_of(mail.send(post(None)).await),
                failure => return failure,
            };
            sleep(SECOND).await;
            effect
        }
    })
}

#[tokio::test(start_paused = true)]
async fn a_write_with_no_key_is_sent_once_whether_a_relay_crashes_or_a_reply_is_lost() {
    for crashes in [false, true] {
        let model = Model::default();
        let outbox = Outbox::new(model.clone(), "mail", DAY).unwrap();
        outbox.add(&mut (), &1).await.unwrap();
        // After a crash, the doubt must outlast an attempt that ends well before the second write.
        let faults = [Fault::ReplaceReply(Reply::new(200)), Fault::DropReply];
        let (shop, mail) =
            (Mock::new(faults.into_iter().skip(usize::from(!crashes))), Mock::new([]));
        let (first, crash) = model.until_crash();
        let _first = relay_two_writes(first, &shop, &mail);
        sleep(ms(100)).await;
        crash();
        let _second = relay_two_writes(model, &shop, &mail);
        sleep(60 * SECOND).await;
        let left = if crashes { vec![(1, SetAsideReason::Unknown)] } else { vec![] };
        assert_eq!((mail.seen().len(), waiting(&outbox).await), (1, 0), "{crashes}");
        assert_eq!(reasons(&outbox).await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_repeat_may_first_fetch_a_token_that_the_send_in_doubt_did_not_need() {
    let (server, outbox) =
        (Mock::new([Fault::DropReply]), Outbox::new(Model::default(), "mail", DAY).unwrap());
    outbox.add(&mut (), &1).await.unwrap();
    let client = policy(None).max_attempts(1).build().unwrap().layer(server.clone());
    let _relay = outbox.relay_with(move |delivery, _: i64| {
        let client = client.clone();
        async move {
            if delivery.attempt > 1 && client.send(post(None)).await.is_err() {
                return Effect::NotSent;
            }
            effect_of(client.send(post(Some(&delivery.key))).await)
        }
    });
    sleep(5 * SECOND).await;
    assert_eq!((server.seen().len(), reasons(&outbox).await), (3, vec![]));
}

#[tokio::test(start_paused = true)]
async fn no_redirect_counts_as_a_delivery() {
    for status in [301, 302, 303, 307, 308] {
        let login = Reply::new(status).with_header("location", "/login");
        let server = Mock::new([Fault::Answer(login)]);
        assert_eq!(relay((DAY, policy(None)), "a", &server, 5 * SECOND).await, None);
        assert_eq!(server.seen().len(), 2, "{status}");
    }
}
