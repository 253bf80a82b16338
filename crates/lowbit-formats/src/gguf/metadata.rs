//! A file's keys, with typed access.

use indexmap::IndexMap;

use super::Value;
use crate::error::{Error, Result};

/// Keys and their values, in the order that they were added.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(IndexMap<String, Value>);

impl Metadata {
    /// No keys.
    pub fn new() -> Self {
        Self::default()
    }

    /// The value of `key` as a `T`, such as `usize`, `f32`, `&str`, `&[i32]` or `&Strings`. An error names the key.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| Error::MissingKey(key.into()))
    }

    /// [`get`](Self::get) for a key that may be absent. A value of another type is still an error.
    pub fn optional<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let wrong = |value: &Value| Error::KeyType { key: key.into(), expected: T::EXPECTED, found: value.describe() };
        self.value(key).map(|value| T::from_value(value).ok_or_else(|| wrong(value))).transpose()
    }

    /// The value of `key` as it is stored.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Sets a key. One that is there already keeps its place.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    /// Removes a key, and returns the value that it had.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.shift_remove(key)
    }

    /// The keys and values, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// A type that a [`Value`] can be read as: a number, `bool`, `&str`, a slice of numbers or bools, or `&Strings`.
///
/// Writers disagree on widths, so an integer reads as any integer type that holds it, and a float as either float.
pub trait FromValue<'a>: Convert<'a> {}

impl<'a, T: Convert<'a>> FromValue<'a> for T {}

/// Not exported, so that no other crate can implement [`FromValue`].
pub trait Convert<'a>: Sized {
    /// What an error says was wanted.
    const EXPECTED: &'static str;

    /// `None` if the value is of another kind or does not fit.
    fn from_value(value: &'a Value) -> Option<Self>;
}

fn integer(value: &Value) -> Option<i128> {
    Some(match *value {
        Value::U8(n) => n.into(),
        Value::I8(n) => n.into(),
        Value::U16(n) => n.into(),
        Value::I16(n) => n.into(),
        Value::U32(n) => n.into(),
        Value::I32(n) => n.into(),
        Value::U64(n) => n.into(),
        Value::I64(n) => n.into(),
        _ => return None,
    })
}

fn float(value: &Value) -> Option<f64> {
    match *value {
        Value::F32(x) => Some(x.into()),
        Value::F64(x) => Some(x),
        _ => None,
    }
}

macro_rules! from_value {
    ($($type:ty),+: $expected:expr, |$value:ident| $convert:expr) => {$(
        impl<'a> Convert<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_value($value: &'a Value) -> Option<Self> {
                $convert
            }
        }
    )+};
}

from_value!(u8, u16, u32, u64, usize: "an unsigned integer in range", |value| integer(value)?.try_into().ok());
from_value!(i8, i16, i32, i64: "an integer in range", |value| integer(value)?.try_into().ok());
from_value!(f32, f64: "a float", |value| float(value).map(|x| x as Self));
from_value!(bool: "a bool", |value| if let Value::Bool(flag) = *value { Some(flag) } else { None });
from_value!(&'a str: "a string", |value| if let Value::String(text) = value { Some(text) } else { None });
