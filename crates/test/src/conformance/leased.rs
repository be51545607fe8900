use std::{collections::HashSet, time::Duration};

use futures_util::{TryStreamExt, future::join_all};
use tower_steady_dedupe::{
    Listing, Record, RecordId, State, Store,
    store::{Change, Fence, Write, Written},
};

use super::{LONG, SHORT, assert_same, get, id, new_id, new_namespace, outlast_short, put, record};

/// Checks the primitives of [`Store`].
///
/// # Panics
///
/// If the store fails, or breaks a rule.
pub async fn check_store(store: &dyn Store) {
    records_come_back_whole(store).await;
    ids_do_not_collide(store).await;
    one_claim_wins(store).await;
    swaps_are_fenced(store).await;
    only_a_lapsed_lease_is_taken_over(store).await;
    only_finished_records_expire(store).await;
    listings_are_whole(store).await;
    the_clock_moves_on(store).await;
    each_write_of_a_batch_gets_its_own_result(store).await;
}

async fn swap(store: &dyn Store, id: &RecordId, fence: Fence, next: Option<&Record>) -> bool {
    store.swap(id, fence, next).await.expect("swapping a record")
}

fn owner_of(record: &Record) -> Fence {
    Fence { token: record.token, lapsed: false }
}

fn usurper_of(record: &Record) -> Fence {
    Fence { token: record.token, lapsed: true }
}

async fn records_come_back_whole(store: &dyn Store) {
    let large: Vec<u8> = (0..=u8::MAX).cycle().take(3 << 20).collect();
    for written in [
        Record { token: u64::MAX, ..record(State::Running, Duration::MAX) },
        Record { token: 0, ..record(State::Succeeded, Duration::MAX) },
        Record { data: large.into(), ..record(State::Refused, LONG) },
        Record { data: "".into(), ..record(State::Panicked, LONG) },
        record(State::Failed, LONG),
    ] {
        let id = new_id();
        assert_eq!(get(store, &id).await, None, "a new key has no record");
        let written = put(store, &id, written).await;
        assert_same(get(store, &id).await, &written, "a record is read as it was written");
        let found = store.claim(&id, &record(State::Running, LONG)).await.expect("claiming");
        let finished = written.state != State::Running;
        let found = found.map(|it| if finished { Record { ttl: written.ttl, ..it } } else { it });
        assert_same(found, &written, "a second claim gets the record");
        assert!(swap(store, &id, owner_of(&written), None).await, "any token is a valid fence");
    }
}

async fn ids_do_not_collide(store: &dyn Store) {
    let (namespace, longest) = (new_namespace(), "k".repeat(255));
    let names: [(&[u8], &str); 8] = [
        (b"a:b", "c"),
        (b"a", "b:c"),
        (b"a", "B:C"),
        (b"a", "b:c "),
        (b"", "{a}*'\"\\%"),
        (b"\xff\0", "c"),
        (b"\xff", "c"),
        (&[b's'; 10_000], &longest),
    ];
    let mut ids = HashSet::from(names.map(|(scope, key)| id(&namespace, scope, key)));
    for id in &ids {
        put(store, id, record(State::Succeeded, LONG)).await;
    }
    let neighbour = id(&namespace.replace('-', "*"), b"a:b", "c");
    put(store, &neighbour, record(State::Succeeded, LONG)).await;
    assert_eq!(list(store, &namespace, Listing::All).await, ids, "ids are listed as written");
    ids = [neighbour.clone()].into();
    assert_eq!(list(store, neighbour.namespace(), Listing::All).await, ids, "a namespace is text");
}

async fn one_claim_wins(store: &dyn Store) {
    let (fresh, expired) = (new_id(), new_id());
    put(store, &expired, record(State::Succeeded, SHORT)).await;
    outlast_short().await;
    for id in [fresh, expired] {
        let claims: Vec<_> = (0..50).map(|_| record(State::Running, LONG)).collect();
        let found = join_all(claims.iter().map(|claim| store.claim(&id, claim))).await;
        let found: Vec<_> = found.into_iter().flat_map(|found| found.expect("claiming")).collect();
        assert_eq!(found.len(), claims.len() - 1, "one of many claims at once wins");
        let winner = get(store, &id).await.expect("the winner's record");
        assert!(found.iter().all(|found| found.token == winner.token), "the rest get its record");
        swap(store, &id, owner_of(&winner), None).await;
    }
}

async fn swaps_are_fenced(store: &dyn Store) {
    let (id, done) = (new_id(), record(State::Succeeded, LONG));
    assert!(!swap(store, &id, owner_of(&done), Some(&done)).await, "a swap creates nothing");
    let claim = put(store, &id, record(State::Running, LONG)).await;
    for next in [Some(&done), None] {
        assert!(!swap(store, &id, owner_of(&done), next).await, "another's token is refused");
    }
    assert_same(get(store, &id).await, &claim, "a refused swap changes nothing");
    outlast_short().await;
    assert!(swap(store, &id, owner_of(&claim), Some(&done)).await, "the owner completes");
    assert!(!swap(store, &id, owner_of(&claim), Some(&claim)).await, "a late renewal is refused");
    let found = get(store, &id).await;
    assert!(found.as_ref().is_some_and(|found| found.age >= SHORT), "a swap keeps the age");
    assert_same(found, &done, "a swap replaces the record");
    assert!(swap(store, &id, owner_of(&done), None).await, "the owner releases");
    assert_eq!(get(store, &id).await, None, "a released key is free");
}

async fn only_a_lapsed_lease_is_taken_over(store: &dyn Store) {
    let id = new_id();
    let first = put(store, &id, record(State::Running, Duration::ZERO)).await;
    assert!(get(store, &id).await.is_some_and(|found| found.is_abandoned()), "no lease is lapsed");
    let renewed = Record { ttl: LONG, ..first.clone() };
    assert!(swap(store, &id, owner_of(&first), Some(&renewed)).await, "a lapsed lease is renewed");
    let rivals: Vec<_> = (0..10).map(|_| record(State::Running, LONG)).collect();
    for next in [Some(&rivals[0]), None] {
        assert!(!swap(store, &id, usurper_of(&first), next).await, "a live lease is not taken");
    }
    swap(store, &id, owner_of(&first), Some(&Record { ttl: SHORT, ..renewed })).await;
    outlast_short().await;
    let tries = rivals.iter().map(|rival| swap(store, &id, usurper_of(&first), Some(rival)));
    let winners = join_all(tries).await.into_iter().filter(|&won| won).count();
    assert_eq!(winners, 1, "one of many takeovers at once wins");
    assert!(!swap(store, &id, owner_of(&first), None).await, "the first owner is fenced off");
}

async fn only_finished_records_expire(store: &dyn Store) {
    let (abandoned, kept, reused) = (new_id(), new_id(), new_id());
    put(store, &abandoned, record(State::Running, SHORT)).await;
    let live = put(store, &kept, record(State::Succeeded, LONG)).await;
    let expired: Vec<_> = (0..5).map(|_| new_id()).chain([reused.clone()]).collect();
    for id in &expired {
        let claim = put(store, id, record(State::Running, LONG)).await;
        swap(store, id, owner_of(&claim), Some(&record(State::Succeeded, SHORT))).await;
    }
    outlast_short().await;
    for id in &expired {
        assert_eq!(get(store, id).await, None, "an expired record is absent before any sweep");
        assert!(list(store, id.namespace(), Listing::All).await.is_empty(), "and is not listed");
    }
    let again = put(store, &reused, record(State::Running, LONG)).await;
    while let swept @ 1.. = store.sweep(2).await.expect("sweeping") {
        assert!(swept <= 2, "a sweep keeps to its limit");
    }
    assert_same(get(store, &kept).await, &live, "a sweep leaves live records");
    assert_same(get(store, &reused).await, &again, "a sweep leaves a key that is in use again");
    let found = get(store, &abandoned).await;
    assert!(found.is_some_and(|found| found.is_abandoned()), "an abandoned record is kept");
}

async fn list(store: &dyn Store, namespace: &str, listing: Listing) -> HashSet<RecordId> {
    store.list(namespace, listing).map_ok(|(id, _)| id).try_collect().await.expect("listing")
}

async fn listings_are_whole(store: &dyn Store) {
    let namespace = new_namespace();
    let (mut all, mut unresolved) = (HashSet::new(), HashSet::new());
    for number in 0..450 {
        let id = id(&namespace, b"tenant", &number.to_string());
        let (state, ttl) = [
            (State::Succeeded, LONG),
            (State::Running, LONG),
            (State::Running, SHORT),
            (State::Refused, LONG),
            (State::Failed, LONG),
            (State::Panicked, LONG),
        ][number % 6];
        put(store, &id, record(state, ttl)).await;
        unresolved.extend((!state.is_resolved()).then(|| id.clone()));
        all.insert(id);
    }
    assert_eq!(list(store, &namespace, Listing::All).await, all, "every record is listed");
    let mut listing = store.list(&namespace, Listing::Unresolved);
    let mut listed = HashSet::new();
    while let Some((id, record)) = listing.try_next().await.expect("listing") {
        swap(store, &id, owner_of(&record), None).await;
        listed.insert(id);
    }
    assert_eq!(listed, unresolved, "unresolved records are listed, even as they are resolved");
}

async fn the_clock_moves_on(store: &dyn Store) {
    let before = store.now().await.expect("reading the clock");
    outlast_short().await;
    assert!(store.now().await.expect("reading the clock") >= before + SHORT, "time passes");
}

async fn each_write_of_a_batch_gets_its_own_result(store: &dyn Store) {
    if store.batch_writer().is_none() {
        return;
    }
    let (held, next) = (record(State::Running, LONG), record(State::Succeeded, LONG));
    // Each case is what the key has, the change, and what it should have then.
    let cases = [
        (None, Change::Claim(next.clone()), Some(&next)),
        (Some(&held), Change::Claim(next.clone()), Some(&held)),
        (Some(&held), Change::Swap(owner_of(&held), Some(next.clone())), Some(&next)),
        (Some(&held), Change::Swap(usurper_of(&held), Some(next.clone())), Some(&held)),
        (Some(&held), Change::Swap(owner_of(&held), None), None),
        (Some(&held), Change::Swap(owner_of(&next), None), Some(&held)),
    ];
    let (cases, mut writes) = (cases.iter().cycle().take(3 * cases.len()), Vec::new());
    for (before, change, _) in cases.clone() {
        let id = new_id();
        if let Some(&before) = before.as_ref() {
            put(store, &id, before.clone()).await;
        }
        writes.push(Write { id, change: change.clone() });
    }
    let writer = store.batch_writer().expect("asked above").await.expect("getting a writer");
    let results = writer.write(&writes).await.expect("writing a batch");
    assert_eq!(results.len(), writes.len(), "each write of a batch has a result");
    for (((before, _, after), write), result) in cases.zip(&writes).zip(results) {
        match result.expect("writing") {
            Written::Applied => assert_ne!(before, after, "a refused write is not called applied"),
            Written::Fenced => {
                assert!(before == after && write.fence().is_some(), "a swap is fenced")
            }
            Written::Found(found) => {
                assert_same(Some(found), before.expect("a record"), "a claim finds")
            }
        }
        let token = get(store, &write.id).await.map(|found| found.token);
        assert_eq!(token, after.map(|it| it.token), "a batch does as its writes would alone");
    }
}
