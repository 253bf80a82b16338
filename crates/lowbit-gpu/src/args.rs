//! A kernel's arguments, defined once for Rust and C++.

use std::any::TypeId;
use std::fmt;

use crate::TensorMap;

/// Defines a kernel's arguments: a `#[repr(C)]` struct, and the same struct for the kernel's C++ source.
///
/// A field is an [`In`], an [`Out`], a `u32`, `i32`, `u64`, `i64` or `f32`, a [`TensorMap`], another such struct,
/// or an array of these.
///
/// ```
/// use lowbit_gpu::{In, Out, kernel_args};
///
/// kernel_args! {
///     struct ScaleArgs { x: In, y: Out, len: u64, factor: f32 }
/// }
/// assert!(ScaleArgs::DECL.to_string().contains("const void* x;"));
/// ```
#[macro_export]
macro_rules! kernel_args {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field:ident: $type:ty),+ $(,)?
    })+) => {$(
        $(#[$meta])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        $vis struct $name {
            $($(#[$field_meta])* $vis $field: $type,)+
        }

        impl $name {
            /// The declaration that a kernel's template names.
            $vis const DECL: &'static $crate::ArgsDecl = &$crate::ArgsDecl::of::<$name>(
                stringify!($name),
                &[$($crate::FieldDecl {
                    name: stringify!($field),
                    offset: ::core::mem::offset_of!($name, $field),
                    of: <$type as $crate::Field>::TYPE,
                }),+],
            );
        }

        impl $crate::KernelArgs for $name {
            const DECL: &'static $crate::ArgsDecl = $name::DECL;
        }

        impl $crate::Field for $name {
            const TYPE: $crate::FieldType = $crate::FieldType::Struct($name::DECL);
        }
    )+};
}

/// A struct defined by [`kernel_args!`].
pub trait KernelArgs: Copy + 'static {
    /// Its layout.
    const DECL: &'static ArgsDecl;
}

/// The layout of a kernel's arguments. It displays as C++ that fails to compile if its layout differs from Rust's.
#[derive(Debug)]
pub struct ArgsDecl {
    pub(crate) name: &'static str,
    pub(crate) rust_type: TypeId,
    size: usize,
    fields: &'static [FieldDecl],
}

impl ArgsDecl {
    #[doc(hidden)]
    pub const fn of<A: 'static>(name: &'static str, fields: &'static [FieldDecl]) -> Self {
        Self { name, rust_type: TypeId::of::<A>(), size: size_of::<A>(), fields }
    }

    /// Writes the structs among the fields and then this one, leaving out those that are `written`.
    fn define(&self, f: &mut fmt::Formatter<'_>, written: &mut Vec<TypeId>) -> fmt::Result {
        let Self { name, size, fields, rust_type } = *self;
        if written.contains(&rust_type) {
            return Ok(());
        }
        written.push(rust_type);
        fields.iter().filter_map(|field| field.of.nested()).try_for_each(|nested| nested.define(f, written))?;
        writeln!(f, "struct {name} {{")?;
        for field in fields {
            writeln!(f, "  {};", field.of.declare(field.name))?;
        }
        writeln!(f, "}};\nstatic_assert(sizeof({name}) == {size});")?;
        for FieldDecl { name: field, offset, .. } in fields {
            writeln!(f, "static_assert(OFFSET_OF({name}, {field}) == {offset});")?;
        }
        Ok(())
    }
}

impl fmt::Display for ArgsDecl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.define(f, &mut Vec::new())
    }
}

/// One field of an [`ArgsDecl`].
#[derive(Debug)]
#[allow(missing_docs, reason = "only kernel_args! names it")]
pub struct FieldDecl {
    pub name: &'static str,
    pub offset: usize,
    pub of: FieldType,
}

/// The C++ type of a field.
#[derive(Debug)]
#[allow(missing_docs, reason = "only kernel_args! names it")]
pub enum FieldType {
    Named(&'static str),
    Array(&'static FieldType, usize),
    Struct(&'static ArgsDecl),
}

impl FieldType {
    fn nested(&self) -> Option<&'static ArgsDecl> {
        match self {
            Self::Named(_) => None,
            Self::Array(element, _) => element.nested(),
            Self::Struct(decl) => Some(decl),
        }
    }

    fn declare(&self, declarator: &str) -> String {
        match self {
            Self::Named(name) | Self::Struct(ArgsDecl { name, .. }) => format!("{name} {declarator}"),
            Self::Array(element, len) => element.declare(&format!("{declarator}[{len}]")),
        }
    }
}

/// A type that both languages lay out alike.
pub trait Field {
    /// How C++ spells it.
    const TYPE: FieldType;
}

macro_rules! fields {
    ($($rust:ty => $cpp:literal),+) => {$(
        impl Field for $rust {
            const TYPE: FieldType = FieldType::Named($cpp);
        }
    )+};
}

fields! {
    In => "const void*", Out => "void*", TensorMap => "TensorMap", f32 => "float",
    u32 => "unsigned", i32 => "int", u64 => "unsigned long long", i64 => "long long"
}

impl<T: Field, const N: usize> Field for [T; N] {
    const TYPE: FieldType = FieldType::Array(&T::TYPE, N);
}

/// An address that a kernel reads, from [`Stream::input`](crate::Stream::input). C++ sees `const void*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct In(pub(crate) u64);

/// An address that a kernel may write, from [`Stream::output`](crate::Stream::output). C++ sees `void*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Out(pub(crate) u64);

impl In {
    /// An absent input.
    pub const NULL: Self = Self(0);

    /// The address on the device.
    pub fn address(self) -> u64 {
        self.0
    }
}

impl Out {
    /// An absent output.
    pub const NULL: Self = Self(0);

    /// The address on the device.
    pub fn address(self) -> u64 {
        self.0
    }
}

impl From<Out> for In {
    fn from(out: Out) -> Self {
        Self(out.0)
    }
}
