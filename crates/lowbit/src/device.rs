//! Finding and naming devices.

use std::fmt;
use std::str::FromStr;

use lowbit_gpu::{Driver, Gpu};

use crate::{Error, Result, Stream};

/// The CPU, a GPU or a simulated GPU. Cheap to clone; two values that name the same device are equal.
///
/// It parses from `auto`, `cpu`, `cuda:N`, `hip:N` and `sim:ARCH`, in any letter case, and displays the same way.
/// `cuda:N@ARCH` is that GPU with only the abilities of an architecture such as `sm_86`, to test and time its kernels.
#[derive(Clone, PartialEq)]
pub struct Device(pub(crate) Option<Gpu>);

/// What stands behind a [`Device`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
    /// An AMD GPU.
    Hip,
    /// A GPU's kernels, run on the host. It is for testing, and slow.
    Simulator,
}

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// What no process has taken. Memory that lowbit keeps for its next tensors is not free.
    pub free: u64,
    /// All of it.
    pub total: u64,
}

impl Device {
    /// The host's processor.
    pub fn cpu() -> Self {
        Self(None)
    }

    /// The NVIDIA GPU with this number.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Ok(Self(Some(Gpu::cuda(ordinal)?)))
    }

    /// The AMD GPU with this number.
    pub fn hip(ordinal: usize) -> Result<Self> {
        Ok(Self(Some(Gpu::hip(ordinal)?)))
    }

    /// A simulated GPU of an architecture such as `sm_80` or `gfx942`.
    pub fn simulator(arch: &str) -> Result<Self> {
        Ok(Self(Some(Gpu::sim(arch)?)))
    }

    /// The first of [`all`](Self::all): a GPU if there is one. A GPU that is present but broken is an error.
    pub fn auto() -> Result<Self> {
        if unless_absent(Gpu::cuda_count())? > 0 {
            return Self::cuda(0);
        }
        unless_absent(Gpu::hip_ordinals())?.first().map_or(Ok(Self::cpu()), |&ordinal| Self::hip(ordinal))
    }

    /// NVIDIA's GPUs, then AMD's with discrete ones before integrated ones, then the CPU.
    pub fn all() -> Result<Vec<Self>> {
        let nvidia = (0..unless_absent(Gpu::cuda_count())?).map(Self::cuda);
        let amd = unless_absent(Gpu::hip_ordinals())?.into_iter().map(Self::hip);
        nvidia.chain(amd).chain([Ok(Self::cpu())]).collect()
    }

    /// Whether its matrix cores take f16 values below 2⁻¹⁴ for zeros, as those of `gfx90a` do.
    pub fn flushes_f16_subnormals(&self) -> bool {
        self.0.as_ref().is_some_and(|gpu| gpu.arch().name == "gfx90a")
    }

    /// Whether it is a GPU of an architecture whose GeForce cards multiply int8 four times as fast as 16-bit floats. A
    /// model then takes [`Activations::Int8`](crate::Activations::Int8) by default.
    pub fn prefers_int8(&self) -> bool {
        self.0.as_ref().is_some_and(|gpu| gpu.arch().prefers_int8)
    }

    /// What stands behind this device.
    pub fn kind(&self) -> DeviceKind {
        match self.0.as_ref().map(Gpu::driver) {
            None => DeviceKind::Cpu,
            Some(Driver::Cuda) => DeviceKind::Cuda,
            Some(Driver::Hip) => DeviceKind::Hip,
            Some(_) => DeviceKind::Simulator,
        }
    }

    /// The hardware's name and main figures, for people to read.
    pub fn description(&self) -> String {
        match &self.0 {
            None => crate::cpu::description(),
            Some(gpu) => {
                let release = gpu.release().map(|release| format!(", {release}")).unwrap_or_default();
                format!("{}, {}, {} compute units{release}", gpu.name(), gpu.arch().name, gpu.sm_count())
            }
        }
    }

    /// A GPU's memory; `None` for the CPU.
    pub fn memory(&self) -> Result<Option<Memory>> {
        let memory = self.0.as_ref().map(Gpu::memory).transpose()?;
        Ok(memory.map(|(free, total)| Memory { free: free as u64, total: total as u64 }))
    }

    /// Gives a GPU's driver the memory of dropped tensors and weights, which is otherwise kept for new ones and does not
    /// count as [free](Memory::free). It waits for the work that used them.
    pub fn release_unused_memory(&self) -> Result<()> {
        Ok(self.0.as_ref().map_or(Ok(()), Gpu::trim)?)
    }

    /// A new queue of work on this device.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream::new(self, self.0.as_ref().map(Gpu::stream).transpose()?))
    }

    /// Puts work on another library's `CUstream` or `hipStream_t`, where zero is the default stream. Only GPUs have
    /// those.
    ///
    /// That library may capture ops in a graph of its own. Such a graph keeps nothing alive: the result, whose scratch
    /// memory it uses, and the weights and tensors must outlast its replays.
    ///
    /// # Safety
    /// `handle` is a stream of this GPU (on CUDA, in its primary context) until the result is dropped.
    pub unsafe fn borrow_stream(&self, handle: usize) -> Result<Stream> {
        let gpu = self.0.as_ref().ok_or_else(|| self.unsupported("another library's streams"))?;
        // SAFETY: the caller's promise.
        Ok(Stream::new(self, Some(unsafe { gpu.borrow_stream(handle) }?)))
    }

    pub(crate) fn unsupported(&self, what: impl Into<String>) -> Error {
        Error::Unsupported { device: self.to_string(), what: what.into() }
    }
}

/// A machine without a vendor's driver has none of its GPUs; any other failure is worth hearing about.
fn unless_absent<T: Default>(gpus: lowbit_gpu::Result<T>) -> Result<T> {
    match gpus {
        Err(lowbit_gpu::Error::NoDriver { .. }) => Ok(T::default()),
        gpus => Ok(gpus?),
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let unknown = || Error::UnknownName {
            what: "device",
            name: name.to_owned(),
            expected: "auto, cpu, cuda:N, cuda:N@ARCH, hip:N or sim:ARCH",
        };
        let lower = name.trim().to_ascii_lowercase();
        match lower.split_once(':') {
            None if lower == "auto" => Self::auto(),
            None if lower == "cpu" => Ok(Self::cpu()),
            None if lower == "cuda" => Self::cuda(0),
            Some(("cuda", rest)) => match rest.split_once('@') {
                None => Self::cuda(rest.parse().map_err(|_| unknown())?),
                Some((ordinal, arch)) => Ok(Self(Some(Gpu::cuda_as(ordinal.parse().map_err(|_| unknown())?, arch)?))),
            },
            None if lower == "hip" => Self::hip(0),
            Some(("hip", ordinal)) => Self::hip(ordinal.parse().map_err(|_| unknown())?),
            Some(("sim", arch)) => Self::simulator(arch),
            _ => Err(unknown()),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            None => f.pad("cpu"),
            Some(gpu) => f.pad(&gpu.to_string()),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
