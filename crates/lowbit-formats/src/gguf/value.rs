//! The values of metadata keys, and their bytes.

use std::fmt;

use super::Strings;
use super::metadata::Convert;
use crate::error::{Error, Result};
use crate::input::Cursor;

const ARRAY_ID: u32 = 9;

/// Something with a layout in a header.
pub(super) trait Field: Sized {
    const MIN_BYTES: usize = size_of::<Self>();

    fn read(input: &mut Cursor) -> Result<Self>;
    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! number_fields {
    ($($number:ty),*) => {$(
        impl Field for $number {
            fn read(input: &mut Cursor) -> Result<Self> {
                input.array().map(Self::from_le_bytes)
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
number_fields!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Field for bool {
    fn read(input: &mut Cursor) -> Result<Self> {
        Ok(u8::read(input)? != 0)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Field for String {
    const MIN_BYTES: usize = 8;

    fn read(input: &mut Cursor) -> Result<Self> {
        let len = input.u64()?;
        input.text(len).map(Self::from)
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        out.extend(self.as_bytes());
    }
}

impl<T: Field> Field for Vec<T> {
    fn read(input: &mut Cursor) -> Result<Self> {
        let count = input.u64()?;
        (0..input.expect("an array", count, T::MIN_BYTES)?).map(|_| T::read(input)).collect()
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        self.iter().for_each(|item| item.write(out));
    }
}

impl Field for Strings {
    fn read(input: &mut Cursor) -> Result<Self> {
        let count = input.u64()?;
        (0..input.expect("an array", count, String::MIN_BYTES)?).map(|_| String::read(input)).collect()
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.iter().len() as u64).write(out);
        self.iter().for_each(|text| text.to_owned().write(out));
    }
}

fn write_with_id(id: u32, field: &impl Field, out: &mut Vec<u8>) {
    id.write(out);
    field.write(out);
}

macro_rules! values {
    ($($id:literal $variant:ident($type:ty) $name:literal in $array:ty as $view:ty,)*) => {
        /// The value of a metadata key. Any of the types inside, a `&str` and a `Vec` of them convert into one.
        ///
        /// Displays a number or a string as itself, and an array as its type and length.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Value {
            $(#[doc = concat!("One ", $name, ".")] $variant($type),)*
            /// Any number of one of the others.
            Array(Array),
        }

        /// An array in the metadata. Arrays do not nest.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Array {
            $(#[doc = concat!("Of ", $name, ".")] $variant($array),)*
        }

        impl Value {
            /// The name of the type, such as `u32`, `string` or `array`.
            pub fn type_name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $name,)*
                    Self::Array(_) => "array",
                }
            }

            /// The value as JSON, with `null` for a float that is not finite.
            #[doc(hidden)]
            pub fn to_json(&self) -> serde_json::Value {
                match self {
                    $(Self::$variant(value) => value.to_owned().into(),)*
                    $(Self::Array(Array::$variant(values)) => values.iter().map(ToOwned::to_owned).collect(),)*
                }
            }
        }

        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(value) => value.fmt(f),)*
                    $(Self::Array(Array::$variant(values)) => write!(f, "[{}; {}]", $name, values.iter().len()),)*
                }
            }
        }

        impl Field for Value {
            fn read(input: &mut Cursor) -> Result<Self> {
                match input.u32()? {
                    $($id => Field::read(input).map(Self::$variant),)*
                    ARRAY_ID => match input.u32()? {
                        $($id => Field::read(input).map(Array::$variant).map(Self::Array),)*
                        ARRAY_ID => Err(Error::Unsupported("an array of arrays".into())),
                        id => Err(Error::Unsupported(format!("an array of metadata type {id}"))),
                    },
                    id => Err(Error::Unsupported(format!("metadata type {id}"))),
                }
            }

            fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(value) => write_with_id($id, value, out),)*
                    $(Self::Array(Array::$variant(values)) => {
                        ARRAY_ID.write(out);
                        write_with_id($id, values, out);
                    })*
                }
            }
        }

        $(
            impl From<$type> for Value {
                fn from(value: $type) -> Self {
                    Self::$variant(value)
                }
            }

            impl From<Vec<$type>> for Value {
                fn from(values: Vec<$type>) -> Self {
                    Self::Array(Array::$variant(values.into_iter().collect()))
                }
            }

            impl<'a> Convert<'a> for &'a $view {
                const EXPECTED: &'static str = concat!("an array of ", $name);

                fn from_value(value: &'a Value) -> Option<Self> {
                    if let Value::Array(Array::$variant(values)) = value { Some(values) } else { None }
                }
            }
        )*
    };
}

values! {
    0 U8(u8) "u8" in Vec<u8> as [u8],
    1 I8(i8) "i8" in Vec<i8> as [i8],
    2 U16(u16) "u16" in Vec<u16> as [u16],
    3 I16(i16) "i16" in Vec<i16> as [i16],
    4 U32(u32) "u32" in Vec<u32> as [u32],
    5 I32(i32) "i32" in Vec<i32> as [i32],
    6 F32(f32) "f32" in Vec<f32> as [f32],
    7 Bool(bool) "bool" in Vec<bool> as [bool],
    8 String(String) "string" in Strings as Strings,
    10 U64(u64) "u64" in Vec<u64> as [u64],
    11 I64(i64) "i64" in Vec<i64> as [i64],
    12 F64(f64) "f64" in Vec<f64> as [f64],
}

impl From<Strings> for Value {
    fn from(texts: Strings) -> Self {
        Self::Array(Array::String(texts))
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl Value {
    /// A few words for an error message.
    pub(super) fn describe(&self) -> String {
        match self {
            Self::String(text) => format!("the string {:?}", text.chars().take(40).collect::<String>()),
            _ => format!("the {} {self}", self.type_name()),
        }
    }
}
