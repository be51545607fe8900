use std::{fmt, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue, Version};
use reqwest::{Body, Response, multipart::Form};
use serde::Serialize;
use tower_steady_core::{Error, IdempotencyKey, internal::CallScope};

use super::{
    Client,
    error::{unsendable, without_url},
};
use crate::CallOptions;

/// reqwest's request builder, with a key and other settings for the call.
#[must_use = "nothing is sent until `send` is awaited"]
pub struct RequestBuilder {
    client: Client,
    inner: reqwest::RequestBuilder,
    options: Option<CallOptions>,
    key: Option<IdempotencyKey>,
}

macro_rules! delegate {
    ($(fn $name:ident($($argument:ident: $type:ty),+);)+) => {$(
        #[doc = concat!("See [`reqwest::RequestBuilder::", stringify!($name), "`].")]
        pub fn $name(self, $($argument: $type),+) -> Self {
            Self { inner: self.inner.$name($($argument),+), ..self }
        }
    )+};
}

impl RequestBuilder {
    pub(super) fn new(client: Client, inner: reqwest::RequestBuilder) -> Self {
        Self { client, inner, options: None, key: None }
    }

    delegate! {
        fn headers(headers: HeaderMap);
        fn basic_auth(username: impl fmt::Display, password: Option<impl fmt::Display>);
        fn bearer_auth(token: impl fmt::Display);
        fn query(query: &(impl Serialize + ?Sized));
        fn version(version: Version);
        fn body(body: impl Into<Body>);
        fn form(form: &(impl Serialize + ?Sized));
        fn json(json: &(impl Serialize + ?Sized));
        fn multipart(form: Form);
    }

    /// See [`reqwest::RequestBuilder::header`].
    pub fn header<K, V>(self, name: K, value: V) -> Self
    where
        HeaderName: TryFrom<K, Error: Into<http::Error>>,
        HeaderValue: TryFrom<V, Error: Into<http::Error>>,
    {
        Self { inner: self.inner.header(name, value), ..self }
    }

    /// The call's deadline: the most that all its attempts, its waits and the response's body may
    /// take. A sooner deadline still wins.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { inner: self.inner.timeout(limit), ..self }
    }

    /// Sends this key, unless the request already has the key's header.
    pub fn idempotency_key(self, key: IdempotencyKey) -> Self {
        Self { key: Some(key), ..self }
    }

    /// The call's other settings.
    pub fn options(self, options: CallOptions) -> Self {
        Self { options: Some(options), ..self }
    }

    /// Makes the call. [`OutcomeExt`](crate::OutcomeExt) reads what became of it.
    ///
    /// # Errors
    ///
    /// If no attempt got a response. The error holds the call's report, and no URL.
    #[track_caller]
    pub fn send(self) -> impl Future<Output = Result<Response, Error>> + Send {
        let Self { client, inner, mut options, key } = self;
        if let Some(key) = key {
            options = Some(options.unwrap_or_default().idempotency_key(key));
        }
        let mut scope = CallScope::of_caller();
        async move {
            let request = inner.build().map_err(|error| unsendable(without_url(error)))?;
            scope.prefer_ambient();
            client.execute_in(scope, request, options).await
        }
    }
}

impl fmt::Debug for RequestBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBuilder").finish_non_exhaustive()
    }
}
