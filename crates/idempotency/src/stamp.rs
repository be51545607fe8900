use std::{any::Any, fmt, sync::Arc, time::Duration};

use tower_steady_core::{
    IdempotencyKey,
    layer::{AttachedKey, KeyField, ShardedArc, next_key},
};

/// Says where a request type keeps its key.
pub trait Stamp<Req> {
    /// Returns the key that `request` carries, having first given it one from [`next_key`] if it
    /// needs one and has none.
    fn stamp(&self, request: &mut Req) -> Option<IdempotencyKey>;

    /// Describes a key that [`stamp`](Self::stamp) returned, for the retry layer to check its own
    /// request by.
    #[inline]
    fn attached(&self, key: IdempotencyKey, window: Option<Duration>) -> AttachedKey {
        AttachedKey::new::<Req>(key, window, None)
    }
}

/// The [`Stamp`] for a request with an `Option<IdempotencyKey>` field.
pub struct Field<Req> {
    name: &'static str,
    field: KeyField<Req>,
    /// `field` again, for a retry layer whose request may be of another type.
    erased: ShardedArc<dyn Any + Send + Sync>,
}

impl<Req: 'static> Field<Req> {
    pub(crate) fn new(name: &'static str, field: KeyField<Req>) -> Self {
        Self { name, field, erased: ShardedArc::new(Arc::new(field)) }
    }
}

impl<Req> Stamp<Req> for Field<Req> {
    #[inline]
    fn stamp(&self, request: &mut Req) -> Option<IdempotencyKey> {
        Some((self.field)(request).get_or_insert_with(|| next_key(&[self.name.as_bytes()])).clone())
    }

    #[inline]
    fn attached(&self, key: IdempotencyKey, window: Option<Duration>) -> AttachedKey {
        AttachedKey::new::<Req>(key, window, Some(self.erased.handle()))
    }
}

impl<Req> Clone for Field<Req> {
    fn clone(&self) -> Self {
        Self { name: self.name, field: self.field, erased: self.erased.clone() }
    }
}

impl<Req> fmt::Debug for Field<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Field").field(&self.name).finish()
    }
}
