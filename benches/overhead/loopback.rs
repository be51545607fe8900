//! Real traffic through hyper, to a server on a thread of its own.

use std::{convert::Infallible, sync::mpsc, thread};

use http::{Response, Uri};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tower::{BoxError, Layer, ServiceExt, service_fn};

use crate::{
    harness::{Entrant, entrant},
    peers::Keyable,
    web,
};

/// Serves until the benchmark ends.
pub(crate) fn server() -> Uri {
    let (sender, receiver) = mpsc::channel();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    thread::spawn(move || {
        runtime.block_on(async {
            let reply =
                async |_| Ok::<_, Infallible>(Response::new(String::from(r#"{"id":"ch_1"}"#)));
            let server = tower_steady_test::serve(service_fn(reply));
            sender.send(server.url("/v1/charges")).unwrap();
            std::future::pending::<()>().await;
        });
    });
    receiver.recv().unwrap().parse().unwrap()
}

fn client<B: http_body::Body<Data: Send> + Send>() -> Client<HttpConnector, B> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    Client::builder(TokioExecutor::new()).build(connector)
}

pub(crate) async fn read(
    response: Response<impl http_body::Body<Error: Into<BoxError>>>,
) -> Result<(), BoxError> {
    response.into_body().collect().await.map(drop).map_err(Into::into)
}

/// Both sides send a key, so that the server does the same work for each.
pub(crate) fn hyper(uri: Uri) -> Vec<Entrant> {
    let post = web::posts(uri, 4, 1 << 10);
    let bare = client().map_err(BoxError::from).map_request(Keyable::keyed).and_then(read);
    let shared: &_ = Box::leak(Box::new(web::stack().layer(client())));
    let ours = service_fn(|post: web::Post| shared.send(post)).map_err(BoxError::from);
    let ours = ours.and_then(read);
    vec![entrant("bare", bare, post.clone()), entrant("steady", ours, post)]
}
