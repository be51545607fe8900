use std::{any::Any, fmt, marker::PhantomData};

use tower_steady_core::{
    IdempotencyKey,
    internal::{ReadKey, next_key},
};

/// Says where a request type keeps its key.
///
/// ```
/// use tower_steady_core::IdempotencyKey;
/// use tower_steady_idempotency::{IdempotencyKeyLayer, Stamp, next_key};
///
/// struct Mail {
///     message_id: Option<String>,
/// }
///
/// #[derive(Clone)]
/// struct InMessageId;
///
/// impl Stamp<Mail> for InMessageId {
///     fn stamp(&self, mail: &mut Mail) -> Option<IdempotencyKey> {
///         mail.message_id.get_or_insert_with(|| next_key(&[b"mail"]).as_str().to_owned());
///         self.key(mail)
///     }
///
///     fn key(&self, mail: &mut Mail) -> Option<IdempotencyKey> {
///         mail.message_id.as_ref()?.parse().ok()
///     }
/// }
///
/// let layer = IdempotencyKeyLayer::new(InMessageId);
/// ```
pub trait Stamp<Req>: Send + Sync + 'static {
    /// Returns the key that `request` carries, having first given it one from [`next_key`] if it
    /// needs one and has none.
    fn stamp(&self, request: &mut Req) -> Option<IdempotencyKey>;

    /// Returns the key that `request` carries, and leaves the request as it is.
    ///
    /// The retry layer asks this of the request that reaches it, which may not be the one
    /// that was stamped. Only a request that carries the key is safe to repeat.
    fn key(&self, request: &mut Req) -> Option<IdempotencyKey>;
}

/// Points to where a request keeps its key.
pub type KeyField<Req> = fn(&mut Req) -> &mut Option<IdempotencyKey>;

/// The [`Stamp`] for a request with an `Option<IdempotencyKey>` field.
pub struct Field<Req> {
    pub(crate) name: &'static str,
    pub(crate) field: KeyField<Req>,
}

impl<Req: 'static> Stamp<Req> for Field<Req> {
    #[inline]
    fn stamp(&self, request: &mut Req) -> Option<IdempotencyKey> {
        Some((self.field)(request).get_or_insert_with(|| next_key(&[self.name.as_bytes()])).clone())
    }

    #[inline]
    fn key(&self, request: &mut Req) -> Option<IdempotencyKey> {
        (self.field)(request).clone()
    }
}

impl<Req> Clone for Field<Req> {
    fn clone(&self) -> Self {
        Self { name: self.name, field: self.field }
    }
}

impl<Req> fmt::Debug for Field<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Field").field(&self.name).finish()
    }
}

/// A [`Stamp`] for requests of type `Req`, as a retry layer for any type can ask it.
pub(crate) struct KeyReader<K, Req>(pub(crate) K, pub(crate) PhantomData<fn(Req)>);

impl<K: Stamp<Req>, Req: 'static> ReadKey for KeyReader<K, Req> {
    fn read_key(&self, request: &mut dyn Any) -> Option<IdempotencyKey> {
        self.0.key(request.downcast_mut()?)
    }
}
