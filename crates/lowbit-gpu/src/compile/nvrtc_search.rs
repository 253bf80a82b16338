//! Finds a release of NVRTC that suits the driver.

use std::env;
use std::path::PathBuf;

use super::nvrtc::Nvrtc;
use crate::driver::cuda;
use crate::installed::{cuda_folders, variable};
use crate::{Error, Result};

const OLDEST_MAJOR: i32 = 12;
/// The release to look for first when there is no driver to suit.
const DEFAULT_MAJOR: i32 = 13;

/// The newest usable release whose major number is at most `limit`.
pub(super) fn find(limit: i32) -> Result<Nvrtc> {
    // A driver runs what its own major release and earlier ones compile.
    let driver = cuda::version().ok().map(|(major, _)| major).filter(|&major| major >= OLDEST_MAJOR);
    let newest = driver.unwrap_or(DEFAULT_MAJOR).min(limit);
    let mut majors = (OLDEST_MAJOR..=newest).rev();
    let wheel = if newest == 12 { "nvidia-cuda-nvrtc-cu12".into() } else { format!("'nvidia-cuda-nvrtc=={newest}.*'") };
    let missing = |problem: String| {
        Error::NoCompiler(format!(
            "{problem}. Get it with `pip install {wheel}`, with `conda install -c conda-forge cuda-nvrtc={newest}` \
             or from the CUDA toolkit; if it is in an unusual place, set LOWBIT_NVRTC to the library or its folder"
        ))
    };
    let usable = |path: PathBuf| match Nvrtc::load(&path) {
        Ok(nvrtc) if (OLDEST_MAJOR..=driver.unwrap_or(limit).min(limit)).contains(&nvrtc.release.0) => {
            tracing::debug!("using {}", path.display());
            Some(nvrtc)
        }
        Ok(_) => None,
        Err(error) => {
            tracing::trace!(%error, "cannot load {}", path.display());
            None
        }
    };

    let wanted = format!("NVIDIA's compiler NVRTC, for CUDA {newest} or earlier,");
    if let Some(chosen) = variable("LOWBIT_NVRTC") {
        let file = |place: PathBuf, major| if place.is_dir() { place.join(file_name(major)) } else { place };
        let found = majors.find_map(|major| env::split_paths(&chosen).find_map(|place| usable(file(place, major))));
        return found.ok_or_else(|| missing(format!("{wanted} is not at {} (LOWBIT_NVRTC)", chosen.display())));
    }
    let found = majors.find_map(|major| {
        usable(file_name(major).into())
            .or_else(|| cuda_folders().map(|dir| dir.join(file_name(major))).find_map(usable))
    });
    found.ok_or_else(|| missing(format!("{wanted} was not found")))
}

fn file_name(major: i32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}
