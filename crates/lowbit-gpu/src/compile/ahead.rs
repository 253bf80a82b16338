//! Kernels for a machine that has no compiler. They lie in its cache's folder, under keys that name none.

use std::path::Path;

use super::cache::{self, Cache};
use super::{Output, Toolchain, simulator_library, unit};
use crate::driver::sim;
use crate::{Arch, Error, Gpu, Instance, Result};

pub(super) fn key(source: &str, target: &str) -> u128 {
    cache::key(["ahead of time", target, source])
}

/// A kind of GPU, or a simulated one, to compile for.
#[derive(Clone, Copy)]
pub struct Target {
    arch: &'static Arch,
    toolchain: Toolchain,
}

impl Target {
    /// From an architecture as a GPU would report it, or `sim:` and an architecture.
    pub fn named(name: &str) -> Result<Self> {
        let name = name.trim().to_ascii_lowercase();
        if let Some(arch) = name.strip_prefix("sim:") {
            return Ok(Self { arch: Arch::named(arch)?.simulated(), toolchain: Toolchain::Simulator });
        }
        let arch = Arch::named(&name).or_else(|error| Arch::of_amd_gpu(&name).ok_or(error))?;
        Ok(Self { arch: super::within_reach(arch), toolchain: Toolchain::without_gpu(arch) })
    }

    /// Like [`Gpu::survey`]. Kernels are chosen by the number of SMs too.
    pub fn survey(self, sm_count: Option<u32>) -> Result<Gpu> {
        let typical = if self.toolchain == Toolchain::Simulator { sim::SM_COUNT } else { self.arch.typical_sms };
        Gpu::survey_with(self.arch, sm_count.unwrap_or(typical).max(1))
    }

    /// Compiles a kernel into `folder`.
    pub fn save(self, Instance { template, params }: &Instance, folder: &Path) -> Result<()> {
        let store = |source: &str, target, output: &Output| {
            let stored = Cache::at(folder).store(key(source, target), output);
            stored.map_err(|error| Error::Write { path: folder.into(), reason: error.to_string() })
        };
        if self.toolchain == Toolchain::Simulator {
            store(
                &unit::simulator_library(),
                super::HOST,
                &Output { binary: simulator_library()?, log: String::new() },
            )?;
        }
        let (compiled, _) = self.toolchain.kernel(self.arch, template, params)?;
        let source = unit::kernel(self.toolchain, self.arch, template, &template.instance(params));
        store(&source, self.arch.name, &compiled.output)
    }
}
