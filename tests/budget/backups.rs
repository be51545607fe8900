//! Endpoints that are used only when the others are out.

use http::Method;
use tokio::time::Instant;
use tower_steady::{Endpoints, Hedge, Registry, settings::Settings};

use crate::{
    replicas::{REFUSED, THREE, WELL, failed, policy, run, sent_to},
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
async fn writes_that_cannot_be_repeated_move_to_a_backup_too() {
    let start = Instant::now();
    let replica =
        move |port| if port == BACKUP || start.elapsed() < ms(1_000) { WELL } else { (503, 1) };
    let (reports, _) = run(policy(&with_backup(2)), Method::POST, 1_000, replica).await;
    assert!(failed(&reports) <= 15, "{}", failed(&reports));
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
