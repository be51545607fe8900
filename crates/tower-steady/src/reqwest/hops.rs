//! Counting the requests that reqwest makes for one attempt. It follows redirects by itself, and
//! its errors do not say which hop they come from.

use std::{cell::Cell, future::poll_fn, pin::pin};

use reqwest::{Client, ClientBuilder, retry};

thread_local! {
    static HOPS: Cell<u32> = const { Cell::new(0) };
}

/// Builds a plain reqwest client that a stack can see into: it makes no retries of its own, and
/// lets the stack know when it has followed a redirect.
///
/// [`Stack::reqwest`](crate::Stack::reqwest) does this for you. Call it for the client that goes
/// under `reqwest-middleware`.
///
/// # Errors
///
/// If reqwest cannot build the client.
pub fn transport(builder: ClientBuilder) -> reqwest::Result<Client> {
    builder.retry(retry::for_host(NoHost).no_budget()).build()
}

/// reqwest asks, as each hop starts, whether its host is the one to retry. That is the only hook
/// that leaves the user's redirect policy alone. Were it never called, we would only claim less.
struct NoHost;

impl PartialEq<&str> for NoHost {
    fn eq(&self, _: &&str) -> bool {
        HOPS.set(HOPS.get().wrapping_add(1));
        false
    }
}

/// Runs `exchange`, and says how many requests it started through a [`transport`].
pub(super) async fn counted<F: Future>(exchange: F) -> (F::Output, u32) {
    let (mut exchange, mut hops) = (pin!(exchange), 0);
    let output = poll_fn(|cx| {
        let before = HOPS.get();
        let polled = exchange.as_mut().poll(cx);
        hops += HOPS.get().wrapping_sub(before);
        polled
    });
    (output.await, hops)
}
