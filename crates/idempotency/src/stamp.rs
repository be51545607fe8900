use std::fmt;

use tower_steady_core::{IdempotencyKey, layer::next_key};

/// Says where a request type keeps its key.
pub trait Stamp<Req> {
    /// Returns the key that `request` carries, having first given it one from [`next_key`] if it
    /// needs one and has none.
    fn stamp(&self, request: &mut Req) -> Option<IdempotencyKey>;
}

/// The [`Stamp`] for a request with an `Option<IdempotencyKey>` field.
pub struct Field<Req> {
    pub(crate) name: &'static str,
    pub(crate) field: fn(&mut Req) -> &mut Option<IdempotencyKey>,
}

impl<Req> Stamp<Req> for Field<Req> {
    #[inline]
    fn stamp(&self, request: &mut Req) -> Option<IdempotencyKey> {
        Some((self.field)(request).get_or_insert_with(|| next_key(&[self.name.as_bytes()])).clone())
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
