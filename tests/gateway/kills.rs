//! Stripe's SDK, two gateways that are killed in turn, and a backend that knows nothing of keys.

use std::{
    collections::BTreeSet,
    process::Stdio,
    sync::{Arc, Mutex},
};

use axum::{Router, body::Body, extract::Request, response::IntoResponse};
use http::StatusCode;
use itertools::Itertools;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, Command},
    time::timeout,
};
use tower_steady_test::{Fault, Proxy};
use tower_steady_tests::services;

use crate::support::*;

const KILLS: usize = 20;

fn python(name: &str, arguments: &[String]) -> Child {
    let mut command = Command::new(services::variable("STEADY_PYTHON"));
    command.arg(script(name)).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
    command.kill_on_drop(true).spawn().unwrap()
}

/// Sends each request to either address, and loses a tenth of the replies.
fn load_balancer(addresses: Arc<Mutex<[String; 2]>>) -> Proxy {
    let client = client(false);
    let forward = async move |mut request: Request| {
        let address = addresses.lock().unwrap()[rand::random_range(0..2)].clone();
        *request.uri_mut() = format!("http://{address}{}", request.uri()).parse().unwrap();
        match client.request(request).await {
            Ok(response) => response.map(Body::new),
            Err(_) => StatusCode::BAD_GATEWAY.into_response(),
        }
    };
    let faults = std::iter::repeat_n(Fault::Pass, 9).chain([Fault::DropReply]).cycle();
    Proxy::to_service(Router::new().fallback(forward), faults)
}

async fn listed(gateway: &Gateway) -> BTreeSet<String> {
    let entries = gateway.unresolved().await;
    entries.iter().map(|entry| entry["key"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL and Stripe's SDK"]
async fn no_order_is_charged_twice_and_each_one_in_doubt_is_listed() {
    let mut backend = python("keyless_backend.py", &[]);
    let (mut charges, mut port) = (BufReader::new(backend.stdout.take().unwrap()), String::new());
    charges.read_line(&mut port).await.unwrap();
    let store = services::postgres_schema().await;
    let more = dedupe(&store) + "dedupe.lease = '2s'";
    let tables = table("api", "/", format!("http://127.0.0.1:{}", port.trim()), &more);

    let mut gateways = [Gateway::start(&tables).await, Gateway::start(&tables).await];
    let addresses = Arc::new(Mutex::new(gateways.each_ref().map(|it| it.address.clone())));
    let hop = load_balancer(addresses.clone());
    let shop = python("stripe_orders.py", &[hop.url("")]);
    for turn in [0, 1].into_iter().cycle().take(KILLS) {
        timeout(PATIENCE, hop.wait_for(hop.seen().len() + 20)).await.unwrap();
        // No other test may take the port while the load balancer still sends to it.
        let next = Gateway::start(&tables).await;
        addresses.lock().unwrap()[turn] = next.address.clone();
        std::mem::replace(&mut gateways[turn], next).process.kill().await.unwrap();
    }
    let results = timeout(PATIENCE, shop.wait_with_output()).await.unwrap().unwrap().stdout;
    let results = String::from_utf8(results).unwrap();
    let results = results.lines().map(|line| line.split_once(' ').unwrap());
    let orders = results.map(|(order, result)| (result, order)).into_group_map();
    backend.kill().await.unwrap();
    let mut charged = String::new();
    charges.read_to_string(&mut charged).await.unwrap();

    let counts = charged.lines().counts();
    assert_eq!(counts.iter().filter(|(_, count)| **count > 1).collect_vec(), []);
    assert_eq!(orders.keys().sorted().collect_vec(), [&"charged", &"unknown"]);
    assert!(orders["charged"].iter().all(|order| counts.contains_key(order)));
    let unknown = BTreeSet::from_iter(orders["unknown"].iter().map(|&order| order.to_owned()));
    assert_eq!(listed(&gateways[0]).await, unknown);
    println!(
        "{KILLS} kills, {} requests: {} charged, {} in doubt and listed ({} of them charged), 0 twice",
        hop.seen().len(),
        orders["charged"].len(),
        unknown.len(),
        unknown.iter().filter(|order| counts.contains_key(&***order)).count(),
    );
}
