//! One transport for each endpoint.

use std::{io, sync::atomic::Ordering::Relaxed};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    Endpoint, Endpoints, Outcome, OutcomeExt, PerEndpoint, Policy, RetryLayer, Verdict,
    retry::Cloned,
};

use crate::support::{IDENTITY, MISNAMED, NAME, Replica, TRANSPORTS, ms, policy, resolved};

#[tokio::test(flavor = "multi_thread")]
async fn writes_reach_each_live_address_of_a_name_once_with_or_without_tls() {
    for transport in TRANSPORTS {
        for (scheme, identity) in [("http", None), ("https", Some(&*IDENTITY))] {
            let mut replicas = join_all([identity; 3].map(Replica::start)).await;
            replicas[0].stop_listening().await;
            let endpoints = resolved(scheme, replicas.iter().map(|it| it.address).collect()).await;
            let client = transport.client(policy(&endpoints));

            let reports = join_all((0..30).map(|_| client("/test.Orders/Add"))).await;
            let case = format!("{transport:?} over {scheme}: {reports:?}");
            assert!(reports.iter().all(|report| report.outcome == Outcome::Succeeded), "{case}");
            let served = [replicas[1].served(), replicas[2].served()];
            assert!(served[0] + served[1] == 30 && !served.contains(&0), "{served:?} {case}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_checks_the_name_and_not_the_address() {
    for transport in TRANSPORTS {
        let replica = Replica::start(Some(&MISNAMED)).await;
        let client = transport.client(policy(&resolved("https", vec![replica.address]).await));
        let outcome = client("/test.Orders/Add").await.outcome;
        assert_eq!((outcome, replica.served()), (Outcome::NotSent, 0), "{transport:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_endpoint_that_leaves_the_list_has_its_connections_closed() {
    for transport in TRANSPORTS {
        let replicas = join_all([None; 2].map(Replica::start)).await;
        let urls: Vec<_> =
            replicas.iter().map(|it| format!("http://{NAME}:{}", it.address.port())).collect();
        let endpoints = Endpoints::new(&urls).unwrap();
        let client = transport.client(policy(&endpoints));
        join_all((0..20).map(|_| client("/test.Orders/Add"))).await;
        let open = || replicas[0].counts.open.load(Relaxed);
        assert!(open() > 0, "{transport:?}");

        endpoints.set(&urls[1..]).unwrap();
        let served = replicas[0].served();
        join_all((0..3).map(|_| client("/test.Orders/Add"))).await;
        let closed = async {
            while open() > 0 {
                sleep(ms(5)).await;
            }
        };
        assert!(timeout(ms(5_000), closed).await.is_ok(), "{transport:?}");
        assert_eq!(replicas[0].served(), served);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plain_service_has_a_transport_for_each_endpoint_too() {
    let mut replicas = join_all([None; 2].map(Replica::start)).await;
    replicas[0].stop_listening().await;
    let transports = PerEndpoint::new(|endpoint| {
        let address = endpoint.address().ok_or("it has no address")?;
        Ok(service_fn(move |()| async move {
            let (mut stream, mut reply) = (TcpStream::connect(address).await?, [0; 12]);
            stream.write_all(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n").await?;
            stream.read_exact(&mut reply).await.map(|_| reply)
        }))
    });
    let adapter = Cloned::new()
        .address(|to: &mut Option<Endpoint>, it: &tower_steady::Endpoint| *to = Some(it.clone()));
    let adapter = adapter.classifier(|result| {
        let refused = result.err()?.find::<io::Error>()?.kind() == io::ErrorKind::ConnectionRefused;
        refused.then_some(Verdict::not_sent().transient())
    });
    let endpoints = Endpoints::new(replicas.iter().map(|it| it.address.to_string())).unwrap();
    let client = RetryLayer::new(adapter)
        .endpoints(endpoints)
        .layer(service_fn(|to: Option<Endpoint>| transports.send(to.as_ref(), ())));

    for reply in join_all((0..10).map(|_| client.clone().oneshot(None))).await {
        assert_eq!(&reply.unwrap(), b"HTTP/1.1 200");
    }
}

#[tokio::test]
async fn a_call_with_no_endpoint_or_no_transport_is_not_sent_and_says_why() {
    let endpoints = Endpoints::new(["http://replica"]).unwrap();
    for (policy, why) in [(Policy::new("orders"), "`Endpoints`"), (policy(&endpoints), "no key")] {
        let transports = PerEndpoint::<tonic::transport::Channel>::new(|_| Err("no key".into()));
        let channel = policy.build().unwrap().tonic(transports);
        let status = channel.oneshot(http::Request::default()).await.err().unwrap();
        assert!(status.outcome() == Outcome::NotSent && status.message().contains(why), "{status}");
    }
}
