//! Python's `grpcio` as the backend.

use std::{net::SocketAddr, process::Stdio};

use futures_util::stream;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};
use tonic_prost::ProstCodec;
use tower_steady::{OutcomeExt, Route};
use tower_steady_tests::{ms, services::variable};

use crate::{
    callers::{policy, tonic},
    effects::Effects,
};

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
#[ignore = "needs Python with grpcio"]
async fn outcomes_are_true_of_a_grpcio_server() {
    let mut python = Command::new(variable("STEADY_PYTHON"));
    python.args(["-c", include_str!("grpcio_server.py")]).kill_on_drop(true);
    let mut server = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let port = lines.next_line().await.unwrap().unwrap().parse().unwrap();
    let slow = Route { deadline: Some(ms(500)), ..Route::new("/test.Shop/Slow") };
    let stack = policy(false).route(slow).build().unwrap();
    let mut client = tonic(&stack, SocketAddr::from(([127, 0, 0, 1], port)));

    let effects = Effects::default();
    for method in
        ["Works", "Refuses", "RefusesSecond", "LargeReply", "Raises", "Slow", "Dies", "Down"]
    {
        let path = format!("/test.Shop/{method}");
        let messages = vec![String::from("line"); if method == "RefusesSecond" { 2 } else { 1 }];
        let request = tonic::Request::new(stream::iter(messages));
        client.ready().await.unwrap();
        let codec = ProstCodec::<String, String>::default();
        let result = client.client_streaming(request, path.parse().unwrap(), codec).await;
        effects.report(&path, result.outcome());
    }
    drop(server.stdin.take());
    while let Some(path) = lines.next_line().await.unwrap() {
        effects.apply(&path);
    }
    let outcomes = effects.assert_truthful();
    assert_eq!((outcomes["succeeded"], outcomes["failed"]), (1, 1));
}
