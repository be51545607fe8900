//! Counting the requests that reqwest makes for one attempt. It follows redirects by itself, and
//! its errors do not say which hop they come from.

use std::cell::Cell;

use reqwest::{Client, ClientBuilder, Method, StatusCode, retry};

use tower_steady_wire::status::Meaning;

/// What reqwest has done for one attempt.
#[derive(Clone, Copy)]
pub(super) struct Hops {
    /// Requests started through a [`transport`].
    pub(super) count: u32,
    is_post: bool,
    /// The last status that a POST got. reqwest does not show it if the body is a stream.
    post_status: Option<StatusCode>,
    /// Whether the request has a credential that reqwest would take along to another host.
    forbids_redirects: bool,
    got_redirect: bool,
}

impl Hops {
    const NONE: Self = Self {
        count: 0,
        is_post: false,
        post_status: None,
        forbids_redirects: false,
        got_redirect: false,
    };

    pub(super) fn of(method: &Method, forbids_redirects: bool) -> Self {
        Self { is_post: method == Method::POST, forbids_redirects, ..Self::NONE }
    }

    /// Forbids redirects to the attempt that is being [watched](Self::watch).
    #[cfg(feature = "reqwest-middleware")]
    pub(super) fn forbid_redirects() {
        HOPS.set(Self { forbids_redirects: true, ..HOPS.get() });
    }

    /// Whether an attempt that is still pending must be dropped. reqwest yields between a redirect
    /// and its next request, so that request has not left.
    pub(super) fn follows_forbidden_redirect(self) -> bool {
        self.forbids_redirects && self.got_redirect
    }

    /// Whether the response may be to a GET that took the place of a POST that was not done. With
    /// a client that is no [`transport`], the only sign of that is that the URL has `moved`.
    pub(super) fn may_have_lost_post(self, moved: impl FnOnce() -> bool) -> bool {
        let done = |status| Meaning::of_status(status) == Meaning::Done;
        self.is_post
            && match self.count {
                0 => moved(),
                1 => false,
                _ => !self.post_status.is_some_and(done),
            }
    }

    /// Counts what `work` does through a [`transport`].
    #[inline]
    pub(super) fn watch<R>(&mut self, work: impl FnOnce() -> R) -> R {
        let outer = HOPS.replace(*self);
        let result = work();
        // A stack further out must hear of these requests too.
        let count = outer.count.wrapping_add(HOPS.get().count.wrapping_sub(self.count));
        *self = HOPS.replace(Self { count, ..outer });
        result
    }
}

thread_local! {
    static HOPS: Cell<Hops> = const { Cell::new(Hops::NONE) };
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
    let watch = retry::for_host(WatchedHost).no_budget().classify_fn(|hop| {
        let mut hops = HOPS.get();
        hops.got_redirect = hop.status().is_some_and(|status| status.is_redirection());
        if hop.method() == Method::POST {
            hops.post_status = hop.status();
        }
        HOPS.set(hops);
        hop.success()
    });
    builder.retry(watch).build()
}

/// Counts hops. As each hop starts, reqwest compares its host with this value to see whether to
/// retry it. That comparison is the only hook that leaves the user's redirect policy alone. If
/// reqwest stopped making it, more outcomes would be unknown, and none would be wrong.
struct WatchedHost;

impl PartialEq<&str> for WatchedHost {
    fn eq(&self, _: &&str) -> bool {
        let hops = HOPS.get();
        HOPS.set(Hops { count: hops.count.wrapping_add(1), ..hops });
        hops.is_post || hops.forbids_redirects
    }
}
