//! What the kernels of several ops share: strides, launch grids, reductions and pipelines. It knows no op.

pub(crate) mod elements;
pub(crate) mod fold;
pub(crate) mod rank;
pub(crate) mod strided;
pub(crate) mod team;
pub(crate) mod tunings;

use lowbit_gpu::{ArgsDecl, Source, Template};

/// The most that a thread of any GPU moves in one access.
pub(crate) const VECTOR_BYTES: usize = 16;

/// Every .cu and .cuh file of the crate, named by its path from `src`. build.rs finds them.
static DEVICE_FILES: &[Source] = include!(concat!(env!("OUT_DIR"), "/device_files.rs"));

/// The kernel `name`, which the file at `path` from `src` defines. In a static, a wrong path fails to compile.
pub(crate) const fn template(name: &'static str, path: &str, args: &'static ArgsDecl) -> Template {
    let mut index = 0;
    while index < DEVICE_FILES.len() {
        // `==` on strings is not const.
        if DEVICE_FILES[index].name.as_bytes().eq_ignore_ascii_case(path.as_bytes()) {
            return Template { name, source: DEVICE_FILES[index], headers: DEVICE_FILES, args };
        }
        index += 1;
    }
    panic!("there is no such file of device code")
}
