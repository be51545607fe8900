//! The stack through reqwest and tonic.

use std::{convert::Infallible, future::ready, hint::black_box};

use bytes::Bytes;
use http::{Extensions, HeaderMap, HeaderValue, Request, Response, Uri, header::CONTENT_TYPE};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use reqwest::ResponseBuilderExt;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next};
use reqwest_retry::{RetryTransientMiddleware, policies::ExponentialBackoff};
use tokio::time::{Instant, timeout};
use tonic::Status;
use tower::{BoxError, Service, ServiceExt, service_fn};

use crate::{
    harness::{Entrant, PendingOnce, entrant},
    peers::{self, ATTEMPT_TIMEOUT, DEADLINE, Inner},
    web,
};

type Sent = reqwest_middleware::Result<reqwest::Response>;

/// Stands in for the network, at the end of the chain.
struct Answer;

#[async_trait::async_trait]
impl Middleware for Answer {
    async fn handle(&self, request: reqwest::Request, _: &mut Extensions, _: Next<'_>) -> Sent {
        let response = Response::builder().url(black_box(request).url().clone()).body("{}");
        PendingOnce::new(Ok(response.unwrap().into())).await
    }
}

/// reqwest-retry has no timeouts of its own.
struct AttemptTimeout;

#[async_trait::async_trait]
impl Middleware for AttemptTimeout {
    async fn handle(
        &self,
        request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Sent {
        timeout(ATTEMPT_TIMEOUT, next.run(request, extensions))
            .await
            .map_err(reqwest_middleware::Error::middleware)?
    }
}

fn builder() -> reqwest::ClientBuilder {
    // Another package may have turned on reqwest's TLS, which then wants a provider.
    #[expect(deprecated, reason = "no connection here uses TLS")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().no_proxy()
}

fn chain() -> ClientBuilder {
    ClientBuilder::new(builder().build().unwrap())
}

fn retrying() -> ClientBuilder {
    let backoff = ExponentialBackoff::builder().build_with_max_retries(2);
    chain().with(RetryTransientMiddleware::new_with_policy(backoff)).with(AttemptTimeout)
}

const BODY: &[u8] = &[b'x'; 1 << 10];

/// `by_hand` adds the key and the deadline that the stack would.
fn posting(name: &'static str, client: ClientWithMiddleware, url: &str, by_hand: bool) -> Entrant {
    let url = reqwest::Url::parse(url).unwrap();
    let post = service_fn(move |()| {
        let request = client.post(url.clone()).body(BODY);
        async move {
            if !by_hand {
                return Ok::<_, BoxError>(request.send().await?.bytes().await?);
            }
            let request = request.header("idempotency-key", peers::random_uuid().to_string());
            timeout(DEADLINE, async { Ok(request.send().await?.bytes().await?) }).await?
        }
    });
    entrant(name, post, || ())
}

pub(crate) fn reqwest_middleware() -> Vec<Entrant> {
    let ours = chain().with(web::stack().reqwest_middleware());
    [("bare", chain(), false), ("steady", ours, false), ("reqwest-retry", retrying(), true)]
        .map(|(name, chain, by_hand)| posting(name, chain.with(Answer).build(), web::URI, by_hand))
        .into()
}

pub(crate) fn reqwest(uri: &Uri) -> Vec<Entrant> {
    let (client, url) = (web::stack().reqwest(builder()).unwrap(), uri.to_string());
    let parsed = reqwest::Url::parse(&url).unwrap();
    let ours = service_fn(move |()| {
        let request = client.post(parsed.clone()).body(BODY);
        async { Ok::<_, BoxError>(request.send().await?.bytes().await?) }
    });
    vec![
        posting("bare", chain().build(), &url, false),
        entrant("steady", ours, || ()),
        posting("reqwest-retry", retrying().build(), &url, true),
    ]
}

/// A unary call, read to its trailers. The peer does the same work as the stack: it buffers the
/// request, sends the time left in `grpc-timeout`, and reads the final status.
pub(crate) fn tonic() -> Vec<Entrant> {
    type Body = tonic::body::Body;
    const MESSAGE: Bytes = Bytes::from_static(&[0; 64]);
    const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");

    #[derive(Clone, Copy)]
    struct Deadline(Instant);

    fn channel() -> impl Inner<Request<Body>, Response = Response<Body>> {
        service_fn(async |request: Request<Body>| {
            black_box(request.into_body().collect().await?);
            let trailers = HeaderMap::from_iter([(Status::GRPC_STATUS, 0.into())]);
            let body = Full::new(MESSAGE).with_trailers(ready(Some(Ok(trailers))));
            PendingOnce::new(Ok(Response::builder()
                .header(CONTENT_TYPE, GRPC)
                .body(Body::new(body))?))
            .await
        })
    }
    fn read<S, B>(name: &'static str, service: S) -> Entrant
    where
        S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
        B: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let post = web::posts(Uri::from_static("http://ledger.test/ledger.Ledger/Post"), 1, 0);
        entrant(name, service.map_err(Into::into).and_then(crate::loopback::read), move || {
            let frames = futures_util::stream::iter([Ok::<_, Infallible>(Frame::data(MESSAGE))]);
            let mut request = post().map(|_| Body::new(StreamBody::new(frames)));
            request.headers_mut().insert(CONTENT_TYPE, GRPC);
            request
        })
    }

    let with_time_left = |mut post: web::Post| {
        let Deadline(deadline) = *post.extensions().get().unwrap();
        let left = format!("{}u", (deadline - Instant::now()).as_micros());
        post.headers_mut().insert("grpc-timeout", left.try_into().unwrap());
        post.map(Body::new)
    };
    let read_status = |frame: Frame<Bytes>| {
        black_box(
            frame.trailers_ref().and_then(|it| it.get(Status::GRPC_STATUS)).map(|it| it == "0"),
        );
        frame
    };
    let tower = peers::tower_stack(channel().map_request(with_time_left), 0.2);
    let buffering = service_fn(move |request: Request<Body>| {
        let (tower, (mut head, body)) = (tower.clone(), request.into_parts());
        head.extensions.insert(Deadline(Instant::now() + DEADLINE));
        async move {
            let request = Request::from_parts(head, Full::new(body.collect().await?.to_bytes()));
            let response = tower.oneshot(request).await?;
            Ok::<_, BoxError>(response.map(|body| body.map_frame(read_status)))
        }
    });
    let ours = web::policy().keyed("/ledger.Ledger/Post").build().unwrap().tonic(channel());
    vec![read("bare", channel()), read("steady", ours), read("tower", buffering)]
}
