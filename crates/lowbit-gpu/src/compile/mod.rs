//! From a template and its parameters to a binary, through the disk cache.

mod ahead;
mod cache;
mod clang;
mod hiprtc;
mod nvrtc;
mod nvrtc_search;
mod report;
mod rtc;
mod unit;

use std::time::Instant;

pub use self::ahead::Target;
use self::cache::Cache;
pub use self::cache::cache_folder;
use self::clang::Clang;
use self::hiprtc::Hiprtc;
use self::nvrtc::Nvrtc;
pub(crate) use self::report::Shape;
use crate::arch::Family;
use crate::installed::variable;
use crate::{Arch, Error, Param, Result, Template};

/// Compiles a kernel for a GPU, which need not be present. NVIDIA's targets need NVRTC, and AMD's need clang.
pub fn compile(arch: &Arch, template: &'static Template, params: &[Param]) -> Result<Compiled> {
    Ok(Toolchain::without_gpu(arch).kernel(arch, template, params)?.0)
}

/// Compiles a kernel as the HIP driver would, with ROCm's own compiler.
#[doc(hidden)]
pub fn compile_with_hiprtc(arch: &Arch, template: &'static Template, params: &[Param]) -> Result<Compiled> {
    Ok(Toolchain::Hiprtc.kernel(arch, template, params)?.0)
}

/// A kernel's binary, and what its compiler said of it.
#[derive(Clone, Debug)]
pub struct Compiled {
    output: Output,
    pub(crate) shape: Shape,
}

impl Compiled {
    /// What a device that runs nothing has in place of a kernel.
    pub(crate) const PLACEHOLDER: Self = Self {
        output: Output { binary: Vec::new(), log: String::new() },
        shape: Shape { threads: 256, shared_bytes: 0, cluster: 1, spreads: false },
    };

    /// A cubin or an AMD code object; or PTX that ends in a NUL, for a GPU that is newer than NVRTC.
    pub fn binary(&self) -> &[u8] {
        &self.output.binary
    }

    /// The compiler's warnings and its report of resources.
    pub fn log(&self) -> &str {
        &self.output.log
    }

    /// Threads in a block.
    pub fn threads(&self) -> u32 {
        self.shape.threads
    }

    /// The size of the kernel's `Shared`.
    pub fn shared_bytes(&self) -> usize {
        self.shape.shared_bytes as usize
    }

    /// Blocks in a cluster.
    pub fn cluster(&self) -> u32 {
        self.shape.cluster
    }

    /// Registers of each thread; on AMD, vector and accumulation registers together.
    pub fn registers(&self) -> u32 {
        report::registers(self.log())
    }

    /// Bytes that each thread stores to memory for want of registers.
    pub fn spill_bytes(&self) -> u32 {
        report::spill_bytes(self.log())
    }

    /// Bytes of each thread's stack: its spills, and arrays that could not be kept in registers.
    pub fn stack_bytes(&self) -> u32 {
        report::stack_bytes(self.log())
    }
}

/// What a compiler makes, and the cache keeps.
#[derive(Clone, Debug, PartialEq)]
struct Output {
    binary: Vec<u8>,
    log: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Origin {
    Cache,
    Compiler,
}

trait Compiler {
    /// Changes whenever the same input might give another output.
    fn version(&self) -> &str;

    /// A failure is the compiler's log.
    fn run(&self, source: &str, flags: &[String]) -> Result<Output, String>;
}

/// A way to build kernels.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Toolchain {
    Nvrtc,
    Hiprtc,
    ClangAmd,
    Simulator,
}

/// The architecture, less any instructions that the NVRTC at hand is too old for.
pub(crate) fn within_reach(arch: &'static Arch) -> &'static Arch {
    let is_too_new = arch.nvfp4 && Nvrtc::get(arch).is_ok_and(|nvrtc| nvrtc.older_target(arch).is_some());
    if is_too_new { Box::leak(Box::new(arch.without_block_scaled_mma())) } else { arch }
}

impl Toolchain {
    fn without_gpu(arch: &Arch) -> Self {
        match arch.family {
            Family::Nvidia => Self::Nvrtc,
            Family::Cdna | Family::Rdna => Self::ClangAmd,
        }
    }

    pub fn kernel(self, arch: &Arch, template: &Template, params: &[Param]) -> Result<(Compiled, Origin)> {
        let compiler = || match self {
            Self::Nvrtc => Nvrtc::get(arch).map(|nvrtc| (nvrtc as _, nvrtc.flags(arch.target()))),
            Self::Hiprtc => Hiprtc::get(arch).map(|hiprtc| (hiprtc as _, hiprtc.flags(arch))),
            Self::ClangAmd => Clang::get().map(|clang| (clang as _, clang::amd_flags(arch))),
            Self::Simulator => Clang::get().map(|clang| (clang as _, clang::simulated_kernel_flags())),
        };
        let kernel = template.instance(params);
        let source = unit::kernel(self, arch, template, &kernel);
        let (output, origin) = build(compiler, &source, &kernel, arch.target().name)?;

        let shape = Shape::read(&output.binary).ok_or_else(|| Error::Compile {
            kernel: kernel.clone(),
            target: arch.name.into(),
            log: "the compiler's output lacks the kernel's shape".into(),
        })?;
        let needed = shape.shared_bytes as usize;
        let limit = arch.shared_per_block;
        if needed > limit {
            return Err(Error::SharedMemory { kernel, arch: arch.name, needed, limit });
        }
        if shape.cluster > 1 && !arch.clusters {
            return Err(Error::Unsupported { device: arch.name.into(), what: format!("the clusters of {kernel}") });
        }
        Ok((Compiled { output, shape }, origin))
    }
}

const HOST: &str = "the host";

/// The shared library that schedules and checks every simulated kernel.
pub(crate) fn simulator_library() -> Result<Vec<u8>> {
    let compiler = || Clang::get().map(|clang| (clang as _, clang::simulator_library_flags()));
    Ok(build(compiler, &unit::simulator_library(), "the simulator", HOST)?.0.binary)
}

/// `compiler` finds one and gives its flags, unless the source was compiled ahead of time.
fn build(
    compiler: impl FnOnce() -> Result<(&'static dyn Compiler, Vec<String>)>,
    source: &str,
    what: &str,
    target: &str,
) -> Result<(Output, Origin)> {
    let cache = Cache::of_user();
    if let Some(output) = cache.as_ref().and_then(|cache| cache.load(ahead::key(source, target))) {
        return Ok((output, Origin::Cache));
    }
    let (compiler, flags) = compiler().map_err(|error| match error {
        Error::NoCompiler(why) if variable("LOWBIT_CACHE").is_some() => {
            let release = env!("CARGO_PKG_VERSION");
            Error::NoCompiler(format!(
                "{why}. LOWBIT_CACHE lacks {what}, which `lowbit warm` of release {release} can make for {target}"
            ))
        }
        error => error,
    })?;
    let key = cache::key([compiler.version(), source].into_iter().chain(flags.iter().map(String::as_str)));
    if let Some(output) = cache.as_ref().and_then(|cache| cache.load(key)) {
        return Ok((output, Origin::Cache));
    }
    let start = Instant::now();
    let output = compiler.run(source, &flags).map_err(|log| Error::Compile {
        kernel: what.into(),
        target: target.into(),
        log,
    })?;
    tracing::debug!("compiled {what} for {target} in {:.0?}", start.elapsed());
    if let Some(Err(error)) = cache.map(|cache| cache.store(key, &output)) {
        tracing::debug!(%error, "cannot keep {what} in the kernel cache");
    }
    Ok((output, Origin::Compiler))
}
