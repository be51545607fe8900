//! Sharing one table between the library and the application.
//!
//! serde's `flatten` would lose both the lines and the check for unknown fields.

use serde::{
    Deserializer,
    de::{self, DeserializeOwned, Visitor, value::Error},
};
use toml::{
    Spanned,
    de::{DeTable, DeValue, ValueDeserializer},
};

use super::{Dependency, SettingsError, source::Source};

type Names = &'static [&'static str];
type Value<'a> = Spanned<DeValue<'a>>;

pub(super) fn dependency() -> Names {
    names::<Dependency>().expect("it is a struct")
}

/// Keeps the fields called `ours`, and reads the rest as a `Theirs`.
pub(super) fn split<'a, Theirs: DeserializeOwned>(
    source: &Source,
    table: Value<'a>,
    ours: Names,
) -> Result<(Value<'a>, Theirs), SettingsError> {
    let span = table.span();
    let (kept, rest): (Vec<_>, Vec<_>) =
        source.table(table)?.into_iter().partition(|(key, _)| ours.contains(&&**key.get_ref()));
    if let Some(theirs) = names::<Theirs>()
        && let Some((key, _)) = rest.iter().find(|(key, _)| !theirs.contains(&&**key.get_ref()))
    {
        let known = [theirs, ours].concat().join("`, `");
        let problem = format_args!("unknown field, expected one of `{known}`");
        return Err(source.error_at(Some(key.span()), problem));
    }
    let table = |fields| Spanned::new(span.clone(), DeValue::Table(DeTable::from_iter(fields)));
    Ok((table(kept), read(source, table(rest))?))
}

pub(super) fn read<T: DeserializeOwned>(source: &Source, value: Value) -> Result<T, SettingsError> {
    T::deserialize(ValueDeserializer::from(value))
        .map_err(|error| source.error_at(error.span(), error.message()))
}

/// The fields that `T` asks for, if it is a plain struct.
fn names<T: DeserializeOwned>() -> Option<Names> {
    let mut names = None;
    _ = T::deserialize(Listener(&mut names));
    names
}

struct Listener<'a>(&'a mut Option<Names>);

impl<'de> Deserializer<'de> for Listener<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(de::Error::custom("only the names are wanted"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        *self.0 = Some(names);
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
