//! Telling a run's calls apart, from each other and from those of an earlier run.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tower_steady::{BoxError, CallOptions, Policy, dedupe::Operation, once::Resolution};

use crate::{
    bank::*,
    service::{Service, behind_each_entry_point},
};

behind_each_entry_point! {
    calls_that_differ_in_a_header_keep_their_own_keys,
    an_identical_call_after_an_unknown_is_not_taken_for_its_resend,
    an_unkeyed_call_that_is_refused_as_a_possible_resend_does_not_stop_the_run,
    a_resend_with_another_header_or_an_unknown_body_applies_once,
    a_marked_resend_that_matches_no_unknown_call_is_refused,
    naming_a_logged_call_keeps_its_key,
    naming_a_changed_call_does_not_send_it,
    a_renamed_call_that_may_be_another_is_sent_only_when_an_operator_says,
    calls_that_differ_only_in_credentials_are_never_swapped,
    headers_that_describe_an_attempt_may_change_and_any_other_is_named,
    a_second_call_of_one_name_is_not_sent_after_the_first_applied,
}

const MULTIPART: (&str, &str) = ("content-type", "multipart/form-data; boundary=x");

async fn calls_that_differ_in_a_header_keep_their_own_keys<C: Send + 'static>(service: Service<C>) {
    let bank = Bank::with_one_attempt();
    bank.script([Turn::LoseReply]);
    let pay = async |_: &Operation<C>| {
        for account in ["a", "b"] {
            _ = bank.post_as("/payouts", &[("account", account)], CallOptions::new()).await;
        }
        Ok(2)
    };
    assert!(service.run(false, pay).await.is_err());
    assert_eq!(service.run(true, pay).await, Ok(2));
    assert_eq!(bank.applied(), ["/payouts 5 for a", "/payouts 5 for b"]);
    assert_ne!(bank.keys()[0], bank.keys()[1]);
}

async fn an_identical_call_after_an_unknown_is_not_taken_for_its_resend<C: Send + 'static>(
    service: Service<C>,
) {
    let bank = Bank::with_one_attempt();
    bank.script([Turn::LoseReply]);
    let pay = async |_: &Operation<C>| {
        _ = bank.post("/payouts", "5").await;
        Ok(bank.post("/payouts", "5").await?.into())
    };
    let stopped = service.run(true, pay).await.unwrap_err();
    assert!(stopped.contains("CallOptions::resend") && bank.applied().len() == 1, "{stopped}");
    assert_eq!((service.run(true, pay).await, bank.applied().len()), (Ok(201), 2));
}

/// No rerun could settle the first, so stopping would leave the operation to an operator.
async fn an_unkeyed_call_that_is_refused_as_a_possible_resend_does_not_stop_the_run<
    C: Send + 'static,
>(
    service: Service<C>,
) {
    let events = Bank::with(Policy::new("events"));
    events.script([Turn::LoseReply]);
    let ended = service.run(true, async |_| {
        for outcome in ["unknown", "not-sent"] {
            assert_eq!(
                events.post("/events", "seen").await.unwrap_err().outcome().as_str(),
                outcome
            );
        }
        Ok(1)
    });
    assert_eq!((ended.await, events.applied().len()), (Ok(1), 1));
}

async fn a_resend_with_another_header_or_an_unknown_body_applies_once<C: Send + 'static>(
    service: Service<C>,
) {
    for headers in [[("x-random", "1"), ("x-random", "2")], [MULTIPART; 2]] {
        for (options, is_sent) in [(CallOptions::new().resend(), true), (CallOptions::new(), false)]
        {
            let bank = Bank::with_one_attempt();
            bank.script([Turn::LoseReply]);
            service.next_operation();
            let ended = service.run(true, async |_| {
                bank.post_as("/charges", &headers[..1], CallOptions::new()).await.unwrap_err();
                Ok(bank.post_as("/charges", &headers[1..], options).await?.into())
            });
            assert_eq!((ended.await.is_ok(), bank.applied().len()), (is_sent, 1), "{headers:?}");
        }
    }
}

async fn a_marked_resend_that_matches_no_unknown_call_is_refused<C: Send + 'static>(
    service: Service<C>,
) {
    let bank = Bank::with_one_attempt();
    bank.script([Turn::LoseReply]);
    let ended = service.run(true, async |_| {
        bank.post("/charges", "5 at 10:00").await.unwrap_err();
        Ok(bank.post_with("/charges", "5 at 10:01", CallOptions::new().resend()).await?.into())
    });
    assert!(ended.await.unwrap_err().contains("send the same body"));
    assert_eq!(bank.applied().len(), 1);
}

/// The token changes too when the call is first named, as a process's own token does in a deploy.
async fn naming_a_logged_call_keeps_its_key<C: Send + 'static>(service: Service<C>) {
    let bank = Bank::new();
    for (name, token) in [(None, "a"), (Some("charge"), "b"), (Some("first charge"), "b")] {
        let commit = name == Some("first charge");
        let ended = service.run(commit, async |_| {
            Ok(bank.post_as("/charges", &[("authorization", token)], step(name)).await?.into())
        });
        assert_eq!((ended.await.is_ok(), bank.applied().len()), (commit, 1));
    }
}

async fn naming_a_changed_call_does_not_send_it<C: Send + 'static>(service: Service<C>) {
    let bank = Bank::new();
    // The work takes no notice of the error, and still must not commit.
    let charge = async |amount, name| {
        Ok(bank.post_with("/charges", amount, step(name)).await.map_or(0, u64::from))
    };
    assert!(service.run(false, async |_| charge("5", None).await).await.is_err());
    assert!(service.run(true, async |_| charge("6", Some("charge")).await).await.is_err());
    assert!(service.reason().await.contains("differs in its body"));
    // The deploy is rolled back.
    assert_eq!(service.run(true, async |_| charge("5", None).await).await, Ok(201));
    assert_eq!(bank.applied(), ["/charges 5"]);
}

async fn a_renamed_call_that_may_be_another_is_sent_only_when_an_operator_says<
    C: Send + 'static,
>(
    service: Service<C>,
) {
    for [old, new] in [[MULTIPART; 2], [("authorization", "a"), ("authorization", "b")]] {
        let bank = Bank::new();
        service.next_operation();
        let send = async |header, name| {
            Ok(bank.post_as("/files", &[header], step(Some(name))).await?.into())
        };
        assert!(service.run(false, async |_| send(old, "upload").await).await.is_err());
        assert!(service.run(true, async |_| send(new, "payment file").await).await.is_err());
        assert!(service.reason().await.contains("resolve call 0 as `rerun`"));
        service.resolve_call(0, Resolution::Rerun).await;
        assert_eq!(service.run(true, async |_| send(new, "payment file").await).await, Ok(201));
        assert_eq!(bank.applied().len(), 1);
    }
}

/// The lookup of seller a's token fails in the first run, which pays b. In steps, the log shows
/// that the two are separate. Otherwise a's call may be b's, renamed, and the rerun stops.
async fn calls_that_differ_only_in_credentials_are_never_swapped<C: Send + 'static>(
    service: Service<C>,
) {
    for (in_steps, paid) in [(true, &["a", "b"][..]), (false, &["b"])] {
        let accounts = Arc::new(Mutex::new(HashMap::new()));
        let shared = accounts.clone();
        let bank = provider(move |request| {
            let [account, key] =
                ["authorization", "idempotency-key"].map(|it| request.headers()[it].clone());
            assert_eq!(*shared.lock().unwrap().entry(key).or_insert(account.clone()), account);
            (201, String::new())
        });
        service.next_operation();
        for run in 1..=3 {
            let pay = async |seller: &'static str, name| {
                if (seller, run) == ("a", 1) {
                    return Err::<_, BoxError>("the vault is down".into());
                }
                Ok(bank.post_as("/payouts", &[("authorization", seller)], step(name)).await?)
            };
            let ended = service.run(run == 3, async |operation| {
                for seller in ["a", "b"] {
                    match in_steps {
                        true => _ = operation.remember(seller, pay(seller, None)).await,
                        false => _ = pay(seller, Some(seller)).await,
                    }
                }
                Ok(2)
            });
            assert_eq!(ended.await.is_ok(), run == 3 && in_steps);
        }
        let mut accounts: Vec<_> = accounts.lock().unwrap().values().cloned().collect();
        accounts.sort();
        assert_eq!(accounts, paid);
    }
}

async fn headers_that_describe_an_attempt_may_change_and_any_other_is_named<C: Send + 'static>(
    service: Service<C>,
) {
    let names = [
        "x-date",
        "salt",
        "cb-access-sign",
        "x-requestid",
        "x-fapi-interaction-id",
        "ocp-apim-subscription-key",
        "x-app-version",
        "x-author-id",
    ];
    for name in names {
        let bank = Bank::new();
        service.next_operation();
        let send =
            async |value| Ok(bank.post_as("/charges", &[(name, value)], step(None)).await?.into());
        assert!(service.run(false, async |_| send("1").await).await.is_err());
        let ended = service.run(true, async |_| send("2").await).await;
        assert_eq!((ended.is_ok(), bank.applied().len()), (name != "x-author-id", 1), "{name}");
    }
    assert!(service.reason().await.contains("differs in its header `x-author-id`"));
}

async fn a_second_call_of_one_name_is_not_sent_after_the_first_applied<C: Send + 'static>(
    service: Service<C>,
) {
    let bank = Bank::new();
    let ended = service.run(true, async |_| {
        bank.post_with("/charges", "5", step(Some("pay"))).await?;
        Ok(bank.post_with("/charges", "6", step(Some("pay"))).await?.into())
    });
    assert!(ended.await.unwrap_err().contains("separate names"));
    assert_eq!(bank.applied().len(), 1);
}
