//! The builder's stack on HTTP requests.

use std::{hint::black_box, time::Duration};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, Uri};
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use tower::{BoxError, Layer, Service, ServiceBuilder, service_fn};
use tower_steady::{
    InboundLayer, Policy, Stack, Steady,
    http::{Body, headers::IDEMPOTENCY_KEY},
};

use crate::{
    harness::{Entrant, PendingOnce, entrant},
    peers::{self, ATTEMPT_TIMEOUT, DEADLINE, Inner, Keyable},
};

pub(crate) type Post = Request<Full<Bytes>>;

impl Keyable for Post {
    fn keyed(mut self) -> Self {
        let key =
            HeaderValue::from_str(peers::random_uuid().hyphenated().encode_lower(&mut [0; 36]));
        self.headers_mut().insert(IDEMPOTENCY_KEY, key.unwrap());
        self
    }
}

pub(crate) fn policy() -> Policy {
    Policy::new("bench")
        .deadline(DEADLINE)
        .attempt_timeout(ATTEMPT_TIMEOUT)
        .dedupe_window(Duration::from_secs(3600))
}

pub(crate) fn stack() -> Stack {
    policy().build().unwrap()
}

/// Makes POSTs whose parts are static, so that threads share no counts through them.
pub(crate) fn posts(
    uri: Uri,
    headers: usize,
    body: usize,
) -> impl Fn() -> Post + Clone + Send + 'static {
    let name = |index| HeaderName::from_static(format!("x-header-{index}").leak());
    let names: &[HeaderName] = (0..headers).map(name).collect::<Vec<_>>().leak();
    let (uri, body): (&str, &[u8]) = (uri.to_string().leak(), vec![b'x'; body].leak());
    let uri = Uri::from_static(uri);
    move || {
        let mut request = Request::new(Full::new(Bytes::from_static(body)));
        (*request.method_mut(), *request.uri_mut()) = (http::Method::POST, uri.clone());
        // A cloned map is exactly full, which a map built as users build it seldom is.
        for name in names {
            request.headers_mut().insert(name, const { HeaderValue::from_static("some value") });
        }
        request
    }
}

pub(crate) const URI: &str = "http://payments.test/v1/charges";

pub(crate) fn accept<B: Send + 'static>()
-> impl Inner<Request<B>, Response = Response<Empty<Bytes>>> {
    service_fn(|request| {
        black_box(request);
        PendingOnce::new(Ok::<_, BoxError>(Response::new(Empty::new())))
    })
}

/// Calls as the README does: by `send`, on one client that every task shares.
pub(crate) fn sending<S, R>(
    name: &'static str,
    client: Steady<S>,
    post: impl Fn() -> Post + Clone + Send + 'static,
) -> Entrant
where
    S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let client: &Steady<S> = Box::leak(Box::new(client));
    entrant(name, service_fn(move |request: Post| client.send(request)), post)
}

pub(crate) fn whole_stack(headers: usize, body: usize) -> Vec<Entrant> {
    beside_peers(posts(Uri::from_static(URI), headers, body))
}

/// A POST from `Request::builder`, which copies each value that it is given as text.
pub(crate) fn from_the_builder() -> Vec<Entrant> {
    beside_peers(|| {
        Request::post(URI)
            .header("authorization", "Bearer 0123456789abcdef0123456789abcdef")
            .header("content-type", "application/json")
            .header("accept", "application/json")
            .header("user-agent", "shop/1.0")
            .body(Full::from(r#"{"amount": 1200, "currency": "eur"}"#.to_owned()))
            .unwrap()
    })
}

fn beside_peers(post: impl Fn() -> Post + Clone + Send + 'static) -> Vec<Entrant> {
    let ours = sending("steady", stack().layer(accept()), post.clone());
    [entrant("bare", accept(), post.clone()), ours]
        .into_iter()
        .chain(peers::all(accept(), 0.2, post))
        .collect()
}

/// No peer can replay a stream.
pub(crate) fn streamed(frames: usize) -> Vec<Entrant> {
    fn drain<B: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static>()
    -> impl Inner<Request<B>, Response = Response<Empty<Bytes>>> {
        service_fn(async |mut request: Request<B>| {
            while let Some(frame) = request.body_mut().frame().await {
                black_box(frame.map_err(Into::into)?);
            }
            PendingOnce::new(Ok(Response::new(Empty::new()))).await
        })
    }
    let post = posts(Uri::from_static(URI), 4, 0);
    let upload = move || {
        let frame =
            |_| Ok::<_, BoxError>(http_body::Frame::data(Bytes::from_static(&[0; 16 << 10])));
        post().map(|_| StreamBody::new(futures_util::stream::iter((0..frames).map(frame))))
    };
    vec![
        entrant("bare", drain(), upload.clone()),
        entrant("steady", stack().layer(drain()), upload),
    ]
}

/// Calls go round `count` dependencies, so that little of each stays in the cache.
pub(crate) fn dependencies(count: usize) -> Vec<Entrant> {
    fn round<S>(name: &'static str, count: usize, make: impl Fn() -> S) -> Entrant
    where
        S: Service<Post, Future: Send, Response: Send, Error: std::fmt::Debug + Send>
            + Clone
            + Send
            + 'static,
    {
        let (mut services, mut turn): (Vec<_>, _) = ((0..count).map(|_| make()).collect(), 0);
        let service = service_fn(move |request| {
            turn = (turn + 1) % count;
            services[turn].call(request)
        });
        entrant(name, service, posts(Uri::from_static(URI), 4, 0))
    }
    vec![
        round("bare", count, accept),
        round("steady", count, || stack().layer(accept())),
        round("tower", count, || peers::tower_stack(accept(), 0.2)),
        round("backon", count, || peers::backon_stack(accept())),
    ]
}

/// The nearest that tower has is a fixed timeout, which reads no header and passes nothing on.
pub(crate) fn inbound() -> Vec<Entrant> {
    let post = posts(Uri::from_static(URI), 4, 0);
    let timed = move || {
        let mut request = post();
        request.headers_mut().insert("request-timeout-ms", HeaderValue::from_static("950"));
        request
    };
    vec![
        entrant("bare", accept(), timed.clone()),
        entrant("steady", InboundLayer::new(DEADLINE).layer(accept()), timed.clone()),
        entrant("tower", ServiceBuilder::new().timeout(DEADLINE).service(accept()), timed),
    ]
}
