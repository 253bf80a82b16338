//! A kernel's source, and the parameters that specialise it.

use std::fmt;

use crate::ArgsDecl;

/// Embeds a file of device code as a [`Source`]. The path is relative to the calling file.
#[macro_export]
macro_rules! source {
    ($path:literal) => {
        $crate::Source { name: $path, text: include_str!($path) }
    };
}

/// One file of device code.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// Its path, with forward slashes, by which an `#include` finds it and the compiler's messages name it.
    pub name: &'static str,
    /// C++20, without any header of the language's or of a vendor's.
    pub text: &'static str,
}

/// A kernel before its parameters are chosen: a C++ struct template of this form.
///
/// ```cpp
/// template <class T, int N>
/// struct Scale {
///   static constexpr int THREADS = 256;
///   struct Shared {};
///   static DEV void run(const ScaleArgs& args, Shared& shared);
/// };
/// ```
///
/// It may also define `MIN_BLOCKS` (blocks that must fit on an SM), `CLUSTER` (blocks in a cluster) and
/// `AWAITS_ITSELF`, which leaves the calls of `start_next_kernel` and `await_previous_kernel` to `run`. With `SPREADS`,
/// whose `Shared` must be over a third of an SM's, a launch of no more blocks than SMs gives each block its own.
/// A kernel without parameters is a plain struct.
#[derive(Debug)]
pub struct Template {
    /// The name of the struct, which profilers show as the kernel's.
    pub name: &'static str,
    /// The file that defines it. It follows the device primitives and the struct of arguments.
    pub source: Source,
    /// The files that `#include "path"` can name, by a path from the including file. Each is included at most once, and
    /// whatever `#if` stands around the line.
    pub headers: &'static [Source],
    /// What `run` takes, from [`kernel_args!`](crate::kernel_args).
    pub args: &'static ArgsDecl,
}

impl Template {
    /// The C++ type that these parameters make of the template.
    pub(crate) fn instance(&self, params: &[Param]) -> String {
        if params.is_empty() {
            return self.name.to_owned();
        }
        format!("{}<{}>", self.name, params.iter().map(Param::to_string).collect::<Vec<_>>().join(", "))
    }
}

/// A template with its parameters. It displays as the C++ type.
#[derive(Clone, Debug)]
pub struct Instance {
    /// The kernel's source.
    pub template: &'static Template,
    /// Its template arguments.
    pub params: Vec<Param>,
}

impl PartialEq for Instance {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.template, other.template) && self.params == other.params
    }
}

impl fmt::Display for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.template.instance(&self.params))
    }
}

/// One template argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Param {
    /// An integer.
    Int(i64),
    /// `true` or `false`.
    Bool(bool),
    /// A C++ type or enumerator.
    Name(&'static str),
    /// A C++ template of one type, and that type.
    Applied(&'static str, &'static str),
}

impl fmt::Display for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => value.fmt(f),
            Self::Bool(value) => value.fmt(f),
            Self::Name(name) => name.fmt(f),
            Self::Applied(template, argument) => write!(f, "{template}<{argument}>"),
        }
    }
}

macro_rules! params {
    ($($type:ty => $variant:ident),+) => {$(
        impl From<$type> for Param {
            fn from(value: $type) -> Self {
                Self::$variant(value as _)
            }
        }
    )+};
}

params!(i32 => Int, u32 => Int, usize => Int, bool => Bool, &'static str => Name);
