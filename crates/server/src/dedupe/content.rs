use std::{future::poll_fn, pin::pin};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body_util::BodyExt;
use tower_steady_core::BoxError;
use tower_steady_http::{Body, Buffered};

/// Any body that the layer can take.
pub trait AnyBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static {}
impl<B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static> AnyBody for B {}

/// A body that has been read, if it was small enough.
pub(super) enum Content {
    Whole {
        data: Bytes,
        trailers: Option<Box<HeaderMap>>,
    },
    /// The body is over the limit. This holds all of it that has not been passed on.
    TooLarge(Box<Body>),
}

impl Content {
    pub(super) async fn read(body: impl AnyBody, limit: usize) -> Result<Self, BoxError> {
        let size = body.size_hint();
        if size.lower() > limit as u64 {
            return Ok(Self::TooLarge(Box::new(Body::new(body))));
        }
        if size.upper().is_some_and(|upper| upper <= limit as u64) {
            return Self::read_all(body).await;
        }
        Box::pin(async move {
            let mut body = Buffered::new(body);
            poll_fn(|cx| body.poll_fill(limit, cx)).await;
            if body.is_drained() {
                return Self::read_all(body).await;
            }
            Ok(Self::TooLarge(Box::new(Body::new(body))))
        })
        .await
    }

    /// Most bodies are one chunk, which this neither copies nor queues.
    async fn read_all(body: impl AnyBody) -> Result<Self, BoxError> {
        let (mut body, mut data, mut trailers) = (pin!(body), Bytes::new(), None);
        while let Some(frame) = body.frame().await {
            match frame.map_err(Into::into)?.into_data() {
                Ok(chunk) if data.is_empty() => data = chunk,
                Ok(chunk) => {
                    let mut joined = BytesMut::from(data);
                    joined.extend_from_slice(&chunk);
                    data = joined.freeze();
                }
                Err(frame) => trailers = frame.into_trailers().ok().map(Box::new),
            }
        }
        Ok(Self::Whole { data, trailers })
    }

    /// The data, unless it is too large.
    pub(super) fn data(&self) -> Option<&Bytes> {
        match self {
            Self::Whole { data, .. } => Some(data),
            Self::TooLarge(_) => None,
        }
    }

    pub(super) fn trailers(&mut self) -> Option<&mut HeaderMap> {
        match self {
            Self::Whole { trailers, .. } => trailers.as_deref_mut(),
            Self::TooLarge(_) => None,
        }
    }
}

impl From<Bytes> for Content {
    fn from(data: Bytes) -> Self {
        Self::Whole { data, trailers: None }
    }
}

impl From<Content> for Body {
    fn from(content: Content) -> Self {
        match content {
            Content::Whole { data, trailers: None } => data.into(),
            Content::Whole { data, trailers: Some(trailers) } => {
                Self::new(Buffered::<Self>::from_bytes(data).with_trailers(*trailers))
            }
            Content::TooLarge(body) => *body,
        }
    }
}
