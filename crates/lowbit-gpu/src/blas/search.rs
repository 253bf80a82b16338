//! Finds the library for a GPU.

use std::path::PathBuf;
use std::sync::OnceLock;

use super::sys::{CUBLAS, Dialect, HIPBLAS, Library};
use crate::arch::Family;
use crate::driver::cuda;
use crate::installed::{cuda_folders, loader_message, variable};
use crate::rocm::Rocm;
use crate::{Driver, Error, Gpu, Result};

/// Earlier releases of hipBLASLt have other constants, or stop the process on a GPU that they do not know.
const OLDEST_ROCM: (i32, i32) = (6, 3);

pub(super) fn library(gpu: &Gpu) -> Result<Option<&'static Library>> {
    type Found = OnceLock<Result<Option<Library>>>;
    static CUBLAS_12: Found = OnceLock::new();
    static NEWEST_CUBLAS: Found = OnceLock::new();
    static HIPBLASLT: Found = OnceLock::new();

    let arch = gpu.arch();
    let known_to_hipblas = (arch.family == Family::Cdna && arch.isa >= 0x90a) || arch.isa == 0x1200;
    let found = match gpu.driver() {
        Driver::Cuda if arch.needs_cuda_12() => CUBLAS_12.get_or_init(|| cublas(12)),
        Driver::Cuda => NEWEST_CUBLAS.get_or_init(|| cublas(cuda::version()?.0)),
        Driver::Hip if known_to_hipblas => HIPBLASLT.get_or_init(hipblas),
        _ => return Ok(None),
    };
    found.as_ref().map(Option::as_ref).map_err(Error::clone)
}

fn cublas(newest: i32) -> Result<Option<Library>> {
    let name =
        |major| if cfg!(windows) { format!("cublasLt64_{major}.dll") } else { format!("libcublasLt.so.{major}") };
    let places = |major| [PathBuf::new()].into_iter().chain(cuda_folders()).map(move |folder| folder.join(name(major)));
    first(&CUBLAS, (12..=newest).rev().flat_map(places))
}

fn hipblas() -> Result<Option<Library>> {
    let rocm = Rocm::get()?;
    let suffixes = [".1", ".0", ""].into_iter().filter(|_| (rocm.release.0, rocm.release.1) >= OLDEST_ROCM);
    first(&HIPBLAS, suffixes.map(|suffix| rocm.beside(&format!("libhipblaslt.so{suffix}"))))
}

/// The first of these files that can be loaded, unless `LOWBIT_BLAS` decides.
fn first(dialect: &'static Dialect, mut files: impl Iterator<Item = PathBuf>) -> Result<Option<Library>> {
    match variable("LOWBIT_BLAS") {
        None => Ok(files.find_map(|file| Library::load(&file, dialect).ok())),
        Some(setting) if setting.as_os_str().eq_ignore_ascii_case("off") => Ok(None),
        Some(file) => Library::load(&file, dialect).map(Some).map_err(|error| {
            let why = loader_message(&error);
            Error::Driver {
                call: "loading LOWBIT_BLAS",
                message: format!("{} is no {}: {why}", file.display(), dialect.prefix),
            }
        }),
    }
}
