//! An open device.

use std::{env, fmt, ptr};

use parking_lot::Mutex;

use crate::blas::Session;
use crate::driver::{Backend, Description, cuda, hip, sim, survey};
use crate::fault::FaultWords;
use crate::kernel::Kernels;
use crate::memory::Pool;
use crate::{Arch, Error, Instance, Kernel, Param, Result, Stream, Template, TensorMap, TensorMapSpec};

/// What runs a [`Gpu`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Driver {
    /// NVIDIA's driver.
    Cuda,
    /// AMD's HIP runtime.
    Hip,
    /// The simulator, on the host.
    Sim,
    /// Nothing: see [`Gpu::survey`].
    Survey,
}

/// The order in which the simulator runs a block's waves between barriers. A correct kernel cannot tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)] // `Order` in device/sim/block.cpp
pub enum WaveOrder {
    /// Ascending in even blocks, descending in odd ones.
    #[default]
    Alternating,
    /// The first block, wave and lane first.
    Ascending,
    /// The last block, wave and lane first.
    Descending,
}

/// A GPU, or a simulated one. Handles to the same device are equal, and share its memory pool and kernels.
#[derive(Clone)]
pub struct Gpu {
    pub(crate) device: &'static Device,
    pub(crate) order: WaveOrder,
}

/// What the handles to one device share. Like the driver's own context, it lasts as long as the process.
pub(crate) struct Device {
    id: DeviceId,
    pub backend: &'static dyn Backend,
    pub description: Description,
    pub pool: Pool,
    pub fault_words: FaultWords,
    pub kernels: Kernels,
    /// Those of streams that have ended. Destroying one would synchronize the device, and so break any thread's capture.
    pub spare_blas: Mutex<Vec<Session>>,
}

#[derive(Clone, Copy, PartialEq)]
enum DeviceId {
    /// With the architecture that it stands in for, if any.
    Cuda(usize, Option<&'static Arch>),
    Hip(usize),
    Sim(&'static Arch),
    Survey(&'static Arch, u32),
    /// A survey that takes the buffers of this device as its own.
    StandIn(&'static Device),
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl Gpu {
    /// The number of NVIDIA GPUs. A missing driver is [`Error::NoDriver`].
    pub fn cuda_count() -> Result<usize> {
        cuda::device_count()
    }

    /// Opens an NVIDIA GPU.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::open(DeviceId::Cuda(ordinal, None))
    }

    /// Opens an NVIDIA GPU with only the abilities of the named architecture, and that one's limits for an SM.
    ///
    /// It is another device than [`cuda`](Self::cuda) gives, with its own buffers and kernels.
    pub fn cuda_as(ordinal: usize, arch: &str) -> Result<Self> {
        Self::open(DeviceId::Cuda(ordinal, Some(Arch::named(arch)?)))
    }

    /// The numbers of the AMD GPUs, discrete ones first. A missing runtime is [`Error::NoDriver`].
    ///
    /// It leaves out those that are too old for the kernels. Where no other is left it keeps the discrete ones, so that
    /// opening one says why it cannot be used.
    pub fn hip_ordinals() -> Result<Vec<usize>> {
        hip::ordinals()
    }

    /// Opens an AMD GPU.
    pub fn hip(ordinal: usize) -> Result<Self> {
        Self::open(DeviceId::Hip(ordinal))
    }

    /// Opens a simulated GPU of the named architecture. Its kernels need clang.
    pub fn sim(arch: &str) -> Result<Self> {
        Self::open(DeviceId::Sim(Arch::named(arch)?))
    }

    /// Opens a stand-in for a typical GPU of the named architecture, to gather its [`instances`](Self::instances).
    ///
    /// It compiles nothing, its work does nothing, and its memory reads as zeros.
    pub fn survey(arch: &str) -> Result<Self> {
        Arch::named(arch).and_then(|arch| Self::survey_with(arch, arch.typical_sms))
    }

    pub(crate) fn survey_with(arch: &'static Arch, sm_count: u32) -> Result<Self> {
        Self::open(DeviceId::Survey(arch, sm_count))
    }

    /// A [survey](Self::survey) that is like this device in all that kernels are chosen by, and takes its buffers.
    pub fn stand_in(&self) -> Result<Self> {
        Self::open(DeviceId::StandIn(self.device))
    }

    /// Whether it is from [`stand_in`](Self::stand_in).
    pub fn is_stand_in(&self) -> bool {
        matches!(self.device.id, DeviceId::StandIn(_))
    }

    /// Whether work on this device may use the buffers of `owner`.
    pub fn takes_buffers_of(&self, owner: &Self) -> bool {
        self == owner || self.device.stands_in_for(owner.device)
    }

    fn open(id: DeviceId) -> Result<Self> {
        static OPEN: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());

        let mut open = OPEN.lock();
        if let Some(device) = open.iter().find(|device| device.id == id) {
            return Ok(Self { device, order: WaveOrder::default() });
        }
        let (backend, description) = match id {
            DeviceId::Cuda(ordinal, arch) => cuda::open(ordinal, arch)?,
            DeviceId::Hip(ordinal) => hip::open(ordinal)?,
            DeviceId::Sim(arch) => sim::open(arch)?,
            DeviceId::Survey(arch, sm_count) => survey::open(arch, sm_count),
            DeviceId::StandIn(Device { description: Description { name, arch, sm_count, .. }, .. }) => {
                let (backend, description) = survey::open(arch, *sm_count);
                (backend, Description { name: name.clone(), ..description })
            }
        };
        let backend = &*Box::leak(backend);
        let pool = match env::var("LOWBIT_POOL") {
            Ok(setting) if setting.eq_ignore_ascii_case("off") => Pool::exact(backend),
            _ => Pool::new(backend, description.guard_bytes),
        };
        let fault_words = FaultWords::new(backend);
        let (kernels, spare_blas) = Default::default();
        let device = &*Box::leak(Box::new(Device { id, backend, description, pool, fault_words, kernels, spare_blas }));
        open.push(device);
        Ok(Self { device, order: WaveOrder::default() })
    }

    /// The same device, whose new streams simulate in that order. A GPU ignores it.
    pub fn with_wave_order(&self, order: WaveOrder) -> Self {
        Self { device: self.device, order }
    }

    /// What runs this device.
    pub fn driver(&self) -> Driver {
        match self.device.id {
            DeviceId::Cuda(..) => Driver::Cuda,
            DeviceId::Hip(_) => Driver::Hip,
            DeviceId::Sim(_) => Driver::Sim,
            DeviceId::Survey(..) | DeviceId::StandIn(_) => Driver::Survey,
        }
    }

    /// The driver's number for this device; 0 for a simulated one.
    pub fn ordinal(&self) -> usize {
        match self.device.id {
            DeviceId::Cuda(ordinal, _) | DeviceId::Hip(ordinal) => ordinal,
            DeviceId::Sim(_) | DeviceId::Survey(..) | DeviceId::StandIn(_) => 0,
        }
    }

    /// What this device can do.
    pub fn arch(&self) -> &'static Arch {
        self.device.description.arch
    }

    /// The name that it is sold under.
    pub fn name(&self) -> &str {
        &self.device.description.name
    }

    /// The release of the vendor's driver, such as `CUDA 13.0`. A simulated GPU has none.
    pub fn release(&self) -> Option<&str> {
        self.device.description.release.as_deref()
    }

    /// The number of SMs, or on AMD of CUs.
    pub fn sm_count(&self) -> u32 {
        self.device.description.sm_count
    }

    /// Free and total bytes, as the driver counts them: what the pool holds is not free. See [`trim`](Self::trim).
    pub fn memory(&self) -> Result<(usize, usize)> {
        self.device.backend.memory()
    }

    /// Gives the memory of dropped buffers back to the driver, after waiting for the work that used them.
    pub fn trim(&self) -> Result<()> {
        self.device.pool.trim()
    }

    /// A new stream.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self, self.device.backend.queue(self.order)?)
    }

    /// Puts work on another library's `CUstream` or `hipStream_t`, where zero is the default stream.
    ///
    /// That library may capture the work in a graph of its own. The [workspace](Stream::scratch) that such a graph uses
    /// lasts as long as the result; keeping other buffers alive is up to the caller.
    ///
    /// # Safety
    /// `handle` is a stream of this GPU (on CUDA, in its primary context) until the result is dropped.
    pub unsafe fn borrow_stream(&self, handle: usize) -> Result<Stream> {
        let unsupported = || Error::Unsupported { device: self.to_string(), what: "another library's streams".into() };
        // SAFETY: the caller's promise.
        Stream::new(self, unsafe { self.device.backend.borrow_queue(handle) }.ok_or_else(unsupported)?)
    }

    /// The kernel that these parameters make of a template: from memory, from the disk cache, or newly compiled.
    ///
    /// After the first call it is cheap enough to call before every launch. It may be called during a capture.
    pub fn kernel(&self, template: &'static Template, params: &[Param]) -> Result<Kernel> {
        self.device.kernels.get(self.device, template, params)
    }

    /// The kernels that this process has got from [`kernel`](Self::kernel), in the order of their names.
    pub fn instances(&self) -> Vec<Instance> {
        self.device.kernels.instances()
    }

    /// How many kernels this process has compiled for the device because no cache had them.
    pub fn compilations(&self) -> usize {
        self.device.kernels.compilations()
    }

    /// Describes a matrix for TMA copies, on a device that has [`Arch::tma`].
    pub fn tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        spec.check()?;
        let map = if self.arch().tma { self.device.backend.tensor_map(spec) } else { None };
        map.unwrap_or_else(|| Err(Error::Unsupported { device: self.to_string(), what: "tensor maps".into() }))
    }
}

impl Device {
    pub fn stands_in_for(&self, other: &'static Self) -> bool {
        self.id == DeviceId::StandIn(other)
    }

    /// Refuses `what` if its owner is another device.
    pub fn check_owns(&self, what: &'static str, owner: &Self) -> Result<()> {
        if ptr::eq(self, owner) {
            return Ok(());
        }
        Err(Error::WrongDevice { what, owner: owner.to_string(), user: self.to_string() })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.id {
            DeviceId::Cuda(ordinal, None) => write!(f, "cuda:{ordinal}"),
            DeviceId::Cuda(ordinal, Some(arch)) => write!(f, "cuda:{ordinal}@{}", arch.name),
            DeviceId::Hip(ordinal) => write!(f, "hip:{ordinal}"),
            DeviceId::Sim(arch) => write!(f, "sim:{}", arch.name),
            DeviceId::Survey(arch, _) => write!(f, "survey:{}", arch.name),
            DeviceId::StandIn(device) => write!(f, "a stand-in for {device}"),
        }
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.device, other.device)
    }
}

impl Eq for Gpu {}

/// Spells the device as `cuda:0`, `cuda:0@sm_86`, `hip:0` or `sim:gfx942`.
impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.device.fmt(f)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({self})")
    }
}
