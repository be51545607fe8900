//! "Not sent" is claimed on proof from the real transport, and on nothing less.

use std::iter::repeat;

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use h2::Reason;
use http::Response;
use http_body::Frame;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::sleep,
};
use tower::ServiceExt;
use tower_steady::{Budget, Policy};
use tower_steady_test::Fault;

use crate::{adapters::Via, scene::Scene, support::*, wire::*};

on_sockets!([http1, http2]:
    a_refused_connection_is_not_sent,
    a_write_goes_once_the_server_is_back,
    calls_that_share_a_refused_connection_are_all_retried,
    a_connection_lost_before_delivery_proves_nothing,
    an_error_from_the_callers_own_body_proves_nothing,
    a_bad_certificate_is_not_retried,
    a_connection_lost_in_the_handshake_is_retried,
    a_reply_lost_inside_tls_is_unknown,
);
on_sockets!([http1]: a_garbled_reply_is_unknown);
on_sockets!([http2]:
    a_refused_stream_is_proof_only_where_that_is_declared,
    other_stream_resets_prove_nothing,
    a_stream_that_goaway_leaves_out_is_retried,
    a_stream_that_goaway_includes_proves_nothing,
);

const IN_DOUBT: &str = "error unknown, sent 1, stop unsafe-to-repeat, applied 0";
const RETRIED: &str = "201 succeeded, sent 2, applied 1";

async fn down(via: Via, policy: Policy) -> Scene {
    let mut scene = via.scene(policy, []);
    scene.proxy.go_down().await;
    scene
}

async fn a_refused_connection_is_not_sent(via: Via) {
    for head in [post(), get()] {
        let story = down(via, plain()).await.story(head).await;
        assert_eq!(story, "error not-sent, sent 3, stop attempts, applied 0");
    }
}

async fn a_write_goes_once_the_server_is_back(via: Via) {
    let budget = Budget::default();
    let mut scene = down(via, plain()).await;
    let client = via.client(plain().backoff(waits_of(millis(300))).budget(budget.clone()));
    let body = streamed(stream::iter(["a", "b", "c"]));
    let call = tokio::spawn(client.oneshot(post().uri(&scene.origin).body(body).unwrap()));
    while budget.snapshot().waiting == 0 {
        sleep(millis(1)).await;
    }
    scene.proxy.come_up();
    assert_eq!(scene.tell(&call.await.unwrap()), RETRIED);
    assert_eq!(scene.applied(), ["abc"]);
}

async fn calls_that_share_a_refused_connection_are_all_retried(via: Via) {
    // Few enough that the budget does not take the dependency for down.
    let scene = down(via, plain().max_attempts(2)).await;
    for story in join_all((0..3).map(|_| scene.story(post()))).await {
        assert_eq!(story, "error not-sent, sent 2, stop attempts, applied 0");
    }
}

async fn a_connection_lost_before_delivery_proves_nothing(via: Via) {
    assert_eq!(via.story(plain(), post(), [Fault::Reset]).await, IN_DOUBT);
    assert_eq!(via.story(deduping(), post(), [Fault::Reset]).await, RETRIED);
}

/// As when a gateway streams one call's response into another's request.
async fn an_error_from_the_callers_own_body_proves_nothing(via: Via) {
    let http2 = Via { http2: true, ..via };
    for other_call in [
        down(via, plain()).await,
        http2.scene(plain(), repeat(Fault::Refuse)),
        via.scene(plain().deadline(millis(10)), [HANG]),
    ] {
        let cause = other_call.call(post()).await.unwrap_err().into_inner();
        let failure = stream::once(async {
            sleep(millis(50)).await;
            Err(cause)
        });
        let body = framed(stream::iter([Ok(Frame::data("half".into()))]).chain(failure));
        let story = ended(&via.scene(deduping(), []).send(post(), body).await);
        assert!(story.ends_with(" unknown, sent 1, stop not-retryable"), "{story}");
    }
}

async fn a_garbled_reply_is_unknown(via: Via) {
    let garble = async |mut stream: TcpStream| {
        stream.read_u8().await.unwrap();
        stream.write_all(b"HTTP/1.1 two hundred\r\n\r\n").await.unwrap();
        _ = stream.read_to_end(&mut Vec::new()).await;
    };
    for (policy, story) in [(plain(), IN_DOUBT), (deduping(), RETRIED)] {
        assert_eq!(via.scene(policy, []).first_connection(garble).await.story(post()).await, story);
    }
}

async fn a_refused_stream_is_proof_only_where_that_is_declared(via: Via) {
    assert_eq!(via.story(plain(), post(), [Fault::Refuse]).await, IN_DOUBT);
    assert_eq!(via.story(deduping(), post(), [Fault::Refuse]).await, RETRIED);
    let declared = || plain().honours_refused_stream();
    assert_eq!(via.story(declared(), post(), [Fault::Refuse]).await, RETRIED);
    let story = via.story(declared(), post(), repeat(Fault::Refuse)).await;
    assert_eq!(story, "error not-sent, sent 3, stop attempts, applied 0");
}

async fn other_stream_resets_prove_nothing(via: Via) {
    for reason in [Reason::INTERNAL_ERROR, Reason::CANCEL, Reason::NO_ERROR, Reason::from(77)] {
        let reset_once = move |accepted: Accepted| async move {
            let mut connection = h2::server::handshake(accepted.stream).await.unwrap();
            connection.accept().await.unwrap().unwrap().1.send_reset(reason);
            while let Some(Ok((_, mut respond))) = connection.accept().await {
                respond.send_response(Response::new(()), true).unwrap();
            }
        };
        let scene = via.scene(plain(), []).behind("http", reset_once).await;
        assert_eq!(scene.story(post()).await, IN_DOUBT, "{reason:?}");
        let scene = via.scene(deduping(), []).behind("http", reset_once).await;
        assert_eq!(ended(&scene.call(post()).await), "200 succeeded, sent 2", "{reason:?}");
    }
}

async fn a_stream_that_goaway_leaves_out_is_retried(via: Via) {
    // `h2` would count a stream as processed on reading its head, so these frames are by hand.
    let turn_away = async |mut stream: TcpStream| {
        const HEADERS: u8 = 1;
        const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
        const GOAWAY_AFTER_NO_STREAM: [u8; 17] =
            [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        stream.read_exact(&mut [0; 24]).await.unwrap();
        stream.write_all(&SETTINGS).await.unwrap();
        let mut frame = [0; 9];
        while frame[3] != HEADERS {
            stream.read_exact(&mut frame).await.unwrap();
            stream.read_exact(&mut vec![0; frame[2].into()]).await.unwrap();
        }
        stream.write_all(&GOAWAY_AFTER_NO_STREAM).await.unwrap();
        _ = stream.read_to_end(&mut Vec::new()).await;
    };
    let story = async |body| {
        let scene = via.scene(plain().backoff(waits_of(millis(50))), []);
        let scene = scene.first_connection(turn_away).await;
        scene.tell(&scene.send(post(), body).await)
    };
    assert_eq!(story(streamed(stream::iter(["a"]))).await, RETRIED);
    // hyper gives the same error to a request whose head it sends all the same. Only a body that
    // it began to read tells the two apart, and reqwest hides that of a body in memory.
    for body in ["", "a"] {
        assert_eq!(story(body.into()).await, if via.is_reqwest { IN_DOUBT } else { RETRIED });
    }
}

async fn a_stream_that_goaway_includes_proves_nothing(via: Via) {
    for reason in [Reason::NO_ERROR, Reason::INTERNAL_ERROR] {
        let take_and_leave = move |accepted: Accepted| async move {
            let handshake = h2::server::Builder::new().handshake::<_, Bytes>(accepted.stream);
            let mut connection = handshake.await.unwrap();
            let _taken = connection.accept().await;
            connection.abrupt_shutdown(reason);
            connection.accept().await;
        };
        let scene = via.scene(plain(), []).behind("http", take_and_leave).await;
        assert_eq!(scene.story(post()).await, IN_DOUBT, "{reason:?}");
    }
}

/// Serves TLS with `acceptor`, once the first `lost` connections have broken in the handshake.
async fn behind_tls(scene: Scene, acceptor: tokio_rustls::TlsAcceptor, lost: usize) -> Scene {
    let handle = move |Accepted { mut stream, earlier, onward }| {
        let acceptor = acceptor.clone();
        async move {
            if earlier < lost {
                // Closing on unread bytes resets the connection; otherwise it ends plainly.
                _ = stream.read(&mut vec![0; if earlier == 0 { 1 } else { 1 << 16 }]).await;
            } else if let Ok(stream) = acceptor.accept(stream).await {
                tunnel(stream, onward).await;
            }
        }
    };
    scene.behind("https", handle).await
}

async fn a_bad_certificate_is_not_retried(via: Via) {
    for identity in [&certificate("127.0.0.1"), &MISNAMED] {
        let scene = behind_tls(via.scene(plain(), []), acceptor(identity), 0).await;
        let result = scene.call(get()).await;
        assert_eq!(ended(&result), "error not-sent, sent 1, stop not-retryable");
        let error = result.unwrap_err();
        assert!(matches!(error.find(), Some(rustls::Error::InvalidCertificate(_))), "{error:?}");
    }
}

async fn a_connection_lost_in_the_handshake_is_retried(via: Via) {
    let scene = behind_tls(via.scene(plain(), []), acceptor(&TRUSTED), 2).await;
    assert_eq!(scene.story(post()).await, "201 succeeded, sent 3, applied 1");
}

async fn a_reply_lost_inside_tls_is_unknown(via: Via) {
    for (policy, story) in [
        (plain(), "error unknown, sent 1, stop unsafe-to-repeat, applied 1"),
        (deduping(), RETRIED),
    ] {
        let scene = behind_tls(via.scene(policy, [Fault::DropReply]), acceptor(&TRUSTED), 0).await;
        assert_eq!(scene.story(post()).await, story);
    }
}
