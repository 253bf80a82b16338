//! One definition of a C library's interface gives both its binding and the assertions that hold it against headers.

/// A type as Rust spells it, and its size.
pub(super) type Type = (&'static str, usize);

/// Declares a table of functions that is filled from a library.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($name:ident($($param:ty),*) -> $result:ty;)+ }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($param),*) -> $result,)+
            _library: libloading::Library,
        }

        impl $table {
            /// A failure is the name of a missing function.
            ///
            /// # Safety
            /// The library's functions have these types.
            pub(super) unsafe fn bind(library: libloading::Library) -> Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: the caller's promise, and the table keeps the library loaded.
                    $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| stringify!($name))?,)+
                    _library: library,
                })
            }

            pub(super) fn assertions() -> String {
                let result_then_params = [$((
                    stringify!($name),
                    &[(stringify!($result), size_of::<$result>()) $(, (stringify!($param), size_of::<$param>()))*][..],
                )),+];
                result_then_params.map(|(name, types)| $crate::rocm::binding::signature(name, types)).concat()
            }
        }
    };
}

/// Declares constants, with a function that asserts their values. `as` gives the C expression, if not the name.
macro_rules! constants {
    ($assertions:ident { $($name:ident: $type:ty = $value:literal $(as $c:literal)?;)+ }) => {
        $(#[allow(non_upper_case_globals)] pub(crate) const $name: $type = $value;)+

        pub(super) fn $assertions() -> String {
            [$($crate::rocm::binding::equality([$($c,)? stringify!($name)][0], $name)),+].concat()
        }
    };
}

pub(super) use {constants, functions};

pub(super) fn equality(expression: &str, value: impl std::fmt::Display) -> String {
    format!("_Static_assert((long)({expression}) == {value}, \"\");\n")
}

pub(super) fn signature(name: &str, types: &[Type]) -> String {
    let spelled: Vec<_> = types.iter().map(|(rust, _)| c_spelling(rust)).collect();
    let result = &spelled[0];
    let params = if types.len() == 1 { "void".into() } else { spelled[1..].join(", ") };
    let mut text =
        format!("_Static_assert(__builtin_types_compatible_p(__typeof__({name}), {result}({params})), \"\");\n");
    for (c, (_, size)) in spelled.iter().zip(types) {
        text += &equality(&format!("sizeof({c})"), size);
    }
    text
}

/// Leaves out `const`, which releases differ in and no ABI knows.
fn c_spelling(rust: &str) -> String {
    let rust = rust.trim();
    match (rust.strip_prefix("*mut").or(rust.strip_prefix("*const")), rust) {
        (Some(pointee), _) => c_spelling(pointee) + "*",
        (_, "usize") => "size_t".into(),
        (_, "c_uchar") => "unsigned char".into(),
        (_, "c_uint") => "unsigned".into(),
        (_, "c_ulonglong") => "unsigned long long".into(),
        _ => rust.trim_start_matches("c_").into(),
    }
}
