//! Endpoints that are used only when the others are out.

use std::iter;

use http::{Method, Request, Response};
use tokio::time::{Instant, sleep};
use tower::{Layer, service_fn};
use tower_steady::{Endpoints, Hedge, RateLimit, Registry, http::Body, settings::Settings};

use crate::{
    replicas::{HUNG, REFUSED, THREE, WELL, failed, policy, run, sent_to},
    support::ms,
};

const BACKUP: u16 = 9;

fn with_backup(primaries: usize) -> Endpoints {
    let endpoints = Endpoints::new(&THREE[..primaries]).unwrap().seeded(1);
    endpoints.set_backups([format!("http://replica:{BACKUP}")]).unwrap();
    endpoints
}

#[tokio::test(start_paused = true)]
async fn a_backup_gets_nothing_while_another_endpoint_works_however_slowly() {
    let one_left = |port| {
        if port == 3 {
            (200, 300)
        } else if port == BACKUP {
            WELL
        } else {
            REFUSED
        }
    };
    let endpoints = with_backup(3);
    run(policy(&endpoints), Method::GET, 500, one_left).await;
    let (reports, ports) = run(policy(&endpoints), Method::GET, 5_000, one_left).await;
    assert_eq!((failed(&reports), sent_to(BACKUP, &ports)), (0, 0));

    let hedged = policy(&with_backup(1)).hedge(Hedge::after(ms(50)));
    assert_eq!(sent_to(BACKUP, &run(hedged, Method::GET, 10, |_| (200, 300)).await.1), 0);
}

#[tokio::test(start_paused = true)]
async fn a_backup_takes_over_when_the_others_are_out_and_gives_way_when_one_returns() {
    for (primaries, bad) in [(1, REFUSED), (3, REFUSED), (1, (503, 1)), (3, (503, 1))] {
        let (endpoints, start) = (with_backup(primaries), Instant::now());
        let replica = move |port| {
            let is_out = (1..4).contains(&start.elapsed().as_secs());
            if port != BACKUP && is_out { bad } else { WELL }
        };
        let (reports, ports) = run(policy(&endpoints), Method::GET, 5_000, replica).await;
        assert_eq!(failed(&reports), 0, "{primaries} {bad:?}");
        assert!(ports.len() < 5_050 && sent_to(BACKUP, &ports) >= 1_500, "{}", ports.len());
        assert_eq!(sent_to(BACKUP, &ports[ports.len() - 500..]), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn writes_that_cannot_be_repeated_move_to_a_backup_after_a_second_of_failures() {
    let start = Instant::now();
    let replica =
        move |port| if port == BACKUP || start.elapsed() < ms(1_000) { WELL } else { (503, 1) };
    let (reports, _) = run(policy(&with_backup(2)), Method::POST, 2_000, replica).await;
    assert_eq!(failed(&reports[1_010..]), 0);
}

#[tokio::test(start_paused = true)]
async fn a_spent_quota_or_a_burst_of_bad_requests_sends_nothing_to_a_backup() {
    for (method, bad, count) in
        [(Method::GET, 429, 1_000), (Method::POST, 429, 1_000), (Method::POST, 500, 100)]
    {
        let mut statuses = iter::repeat_n(200, 500).chain(iter::repeat_n(bad, count));
        let replica = move |_| (statuses.next().unwrap_or(200), 10);
        let (_, ports) = run(policy(&with_backup(1)), method, 2_000, replica).await;
        assert_eq!(sent_to(BACKUP, &ports), 0, "{bad}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hung_backup_does_not_fail_the_calls_that_the_primary_can_answer() {
    // The primary fails one attempt in twenty, or restarts.
    let faults: [fn(u32, u128) -> bool; 2] =
        [|count, _| count.is_multiple_of(20), |_, millis| (4_000..4_500).contains(&millis)];
    for is_faulty in faults {
        let (start, mut count) = (Instant::now(), 0);
        let replica = move |port| {
            count += 1;
            match port {
                BACKUP => HUNG,
                _ if is_faulty(count, start.elapsed().as_millis()) => (503, 1),
                _ => WELL,
            }
        };
        let (reports, _) = run(policy(&with_backup(1)), Method::GET, 8_000, replica).await;
        // By chance, one call in 8,000 meets three of the faults.
        assert!(failed(&reports) <= 2, "{}", failed(&reports));
    }
}

#[tokio::test(start_paused = true)]
async fn the_wait_that_a_primarys_503_asks_for_does_not_bind_the_backup_but_a_429s_does() {
    for (status, gets) in [(503, 200), (429, 429)] {
        let server = service_fn(move |request: Request<Body>| async move {
            let is_backup = request.uri().port_u16() == Some(BACKUP);
            let wait = Response::builder().status(status).header("retry-after", 30);
            if is_backup { Response::builder() } else { wait }.body(String::new())
        });
        let client = policy(&with_backup(1)).build().unwrap().layer(server);
        // The primary is ejected on the way, and later calls probe it.
        for _ in 0..200 {
            assert_eq!(client.send(Request::new(Body::empty())).await.unwrap().status(), gets);
            sleep(ms(1_000)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_backups_slow_name_holds_up_no_call_to_the_primary() {
    let endpoints =
        Endpoints::new(["http://10.0.0.1:1"]).unwrap().resolving_with(async |_, port| {
            sleep(ms(1_500)).await;
            Ok(vec![([10, 8, 0, 1], port).into()])
        });
    endpoints.set_backups(["http://backup.test:9"]).unwrap();
    for _ in 0..3 {
        let policy = policy(&endpoints).deadline(ms(1_000));
        assert_eq!(failed(&run(policy, Method::GET, 1, |_| WELL).await.0), 0);
        sleep(ms(30_000)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_queue_for_a_rate_limit_fail_over_too() {
    let start = Instant::now();
    let replica =
        move |port| if port == BACKUP || start.elapsed() < ms(5_000) { WELL } else { (503, 1) };
    let policy = policy(&with_backup(1)).rate_limit(RateLimit::per_second(450).unwrap());
    assert_eq!(failed(&run(policy, Method::GET, 4_000, replica).await.0), 0);
}

#[tokio::test(start_paused = true)]
async fn a_dead_backup_does_not_prolong_an_outage() {
    let (endpoints, start) = (with_backup(2), Instant::now());
    let replica = move |port| {
        if port == BACKUP || start.elapsed() < ms(25_000) { (503, 1) } else { WELL }
    };
    let (reports, _) = run(policy(&endpoints), Method::GET, 15_000, replica).await;
    assert_eq!(failed(&reports[12_600..]), 0);
}

#[test]
fn backups_come_from_settings_and_follow_a_reload() {
    let registry = Registry::new();
    let load = |table: &str| {
        let settings = <Settings>::parse("app.toml", &format!("[dependency.orders]\n{table}"))?;
        registry.load(&settings.dependencies)?;
        let status = registry.stack("orders").unwrap().endpoints().unwrap().status();
        Ok(status.iter().map(|it| it.endpoint.is_backup()).collect::<Vec<_>>())
    };
    let urls = "urls = ['http://10.0.0.1:1']\n";
    assert_eq!(load(&format!("{urls}backup_urls = ['http://10.8.0.1:1']")).unwrap(), [false, true]);
    assert_eq!(load(urls).unwrap(), [false]);
    let error: tower_steady::settings::SettingsError = load("backup_urls = []").unwrap_err();
    assert!(error.to_string().ends_with("`backup_urls` needs `urls`"), "{error}");
}
