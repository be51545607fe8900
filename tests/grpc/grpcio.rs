//! Python's `grpcio` at the other end.

use std::{iter, net::SocketAddr, process::Stdio, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    time::Instant,
};
use tonic::{Code, Response, service::Routes, transport::Server};
use tower_steady::{InboundLayer, Outcome, Policy, Safety, Stop};
use tower_steady_tests::services::variable;

use crate::support::*;

fn python() -> Command {
    let mut python = Command::new(variable("STEADY_PYTHON"));
    python.args(["-c", include_str!("grpcio_peer.py")]).kill_on_drop(true);
    python
}

#[tokio::test]
#[ignore = "needs Python with grpcio"]
async fn a_grpcio_server_agrees_on_deadlines_pushback_and_attempts() {
    let mut server = python().stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let port = BufReader::new(server.stdout.take().unwrap()).lines().next_line().await.unwrap();
    let address = SocketAddr::from(([127, 0, 0, 1], port.unwrap().parse().unwrap()));
    let call = async |policy: Policy, script: &str| {
        Client::new(policy, address).unary(PUT, script.to_owned()).await
    };

    let start = Instant::now();
    let reply = call(policy().deadline(ms(10_000)), "fail fail:400").await;
    assert_eq!(summary(&reply), (Outcome::Succeeded, 3, None));
    let (earlier, left) = reply.as_ref().unwrap().get_ref().split_once(' ').unwrap();
    let (taken, left) = (start.elapsed(), Duration::from_secs_f64(left.parse().unwrap()));
    assert_eq!(earlier, "2");
    assert!(taken >= ms(400) && left <= ms(9600) && taken + left >= ms(9900), "{taken:?} {left:?}");

    for (script, code, stop) in [
        ("fail:-1", Code::Unavailable, Stop::ServerSaidNo),
        ("late", Code::Unavailable, Stop::UnsafeToRepeat),
        ("hang", Code::DeadlineExceeded, Stop::Deadline),
        ("stall", Code::DeadlineExceeded, Stop::Deadline),
    ] {
        let status = call(policy().deadline(ms(600)), script).await.unwrap_err();
        assert_eq!((status.code(), summary(&status)), (code, (UNKNOWN, 1, Some(stop))), "{script}");
    }

    // Only a read is sent again beside an attempt that is still open.
    let reads = Policy::new("ledger").safety(PUT, Safety::Read);
    let patient = reads.deadline(LONG).attempt_timeout(ms(400)).collect_up_to(1024).max_attempts(4);
    assert_eq!(summary(&call(patient, "hang stall late").await), (Outcome::Succeeded, 4, None));
}

/// Calls a tonic server that has the inbound layer, and tells the code and the time taken.
async fn grpcio_calls(
    routes: axum::Router,
    layer: InboundLayer,
    seconds: &str,
) -> (String, Duration) {
    let (address, incoming) = bind();
    let mut server = Server::builder().layer(layer);
    tokio::spawn(server.add_routes(Routes::from(routes)).serve_with_incoming(incoming));
    let output = python().args([&address.to_string(), seconds]).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let (code, millis) = str::from_utf8(&output.stdout).unwrap().trim().split_once(' ').unwrap();
    (code.to_owned(), ms(millis.parse().unwrap()))
}

#[tokio::test]
#[ignore = "needs Python with grpcio"]
async fn a_grpcio_clients_deadline_is_clamped_and_its_retries_are_counted() {
    let (code, taken) =
        grpcio_calls(Script::new([Step::Hang]).routes(), InboundLayer::new(ms(300)), "15").await;
    assert_eq!(code, "DEADLINE_EXCEEDED");
    assert!(taken >= ms(300) && taken < ms(10_000), "{taken:?}");

    let pushback = Step::Fail(status(Code::Unavailable, &[("grpc-retry-pushback-ms", "300")]));
    let script = Script::new([fail(Code::Unavailable), pushback]);
    let (code, taken) = grpcio_calls(script.routes(), InboundLayer::new(LONG), "15").await;
    assert!(code == "OK" && taken >= ms(300), "{code} {taken:?}");
    let seen = script.seen();
    let counts: Vec<_> =
        seen.iter().map(|seen| seen.header("grpc-previous-rpc-attempts")).collect();
    assert_eq!(counts, [None, Some("1"), Some("2")]);
}

#[tokio::test]
#[ignore = "needs Python with grpcio"]
async fn a_grpcio_clients_deadline_travels_down_and_its_retries_do_not_multiply_ours() {
    let script = Script::new(iter::repeat_n(fail(Code::Unavailable), 12));
    let child = script.client(policy());
    let parent = routes(move |_| {
        let child = child.clone();
        async move {
            let reply = child.call(PUT).await?.into_inner();
            Ok(Response::new(stream::iter([Ok(reply)]).boxed()))
        }
    });
    let (code, _) = grpcio_calls(parent, InboundLayer::new(LONG), "5").await;
    assert_eq!((&*code, script.seen().len()), ("UNAVAILABLE", 3));
    let told = script.seen()[0].timeout().unwrap();
    assert!(told <= ms(5000) && told > ms(3000), "{told:?}");
}
