//! Loaded kernels, and a device's table of them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, ptr};

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use crate::compile::{Compiled, Origin, Shape};
use crate::driver::Opaque;
use crate::gpu::Device;
use crate::{Instance, Param, Result, Template};

/// A kernel that is ready to launch on one device, from [`Gpu::kernel`](crate::Gpu::kernel).
#[derive(Clone)]
pub struct Kernel(pub(crate) &'static Loaded);

pub(crate) struct Loaded {
    pub device: &'static Device,
    pub template: &'static Template,
    pub function: Box<Opaque>,
    shape: Shape,
}

impl Kernel {
    /// Threads in a block.
    pub fn threads(&self) -> u32 {
        self.0.shape.threads
    }

    /// The size of the kernel's `Shared`.
    pub fn shared_bytes(&self) -> usize {
        self.0.shape.shared_bytes as usize
    }

    /// Blocks in a cluster.
    pub fn cluster(&self) -> u32 {
        self.0.shape.cluster
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} on {})", self.0.template.name, self.0.device)
    }
}

/// The kernels of one device, by the address of their template and then by their parameters.
#[derive(Default)]
pub(crate) struct Kernels {
    slots: RwLock<FxHashMap<usize, Instances>>,
    compilations: AtomicUsize,
}

type Instances = FxHashMap<Box<[Param]>, &'static Slot>;

#[derive(Default)]
struct Slot {
    loaded: OnceLock<Loaded>,
    /// Makes threads that want this kernel wait for one compilation, without holding up those that want others.
    loading: Mutex<()>,
}

impl Kernels {
    pub fn get(&self, device: &'static Device, template: &'static Template, params: &[Param]) -> Result<Kernel> {
        let slot = self.slot(template, params);
        if let Some(loaded) = slot.loaded.get() {
            return Ok(Kernel(loaded));
        }
        let _loading = slot.loading.lock();
        if let Some(loaded) = slot.loaded.get() {
            return Ok(Kernel(loaded));
        }
        let compiled = match device.description.toolchain {
            Some(toolchain) => {
                let (compiled, origin) = toolchain.kernel(device.description.arch, template, params)?;
                self.compilations.fetch_add((origin == Origin::Compiler).into(), Ordering::Relaxed);
                compiled
            }
            None => Compiled::PLACEHOLDER,
        };
        let function = device.backend.load(template.name, &compiled)?;
        Ok(Kernel(slot.loaded.get_or_init(|| Loaded { device, template, function, shape: compiled.shape })))
    }

    pub fn instances(&self) -> Vec<Instance> {
        let slots = self.slots.read();
        let instances = slots.values().flatten().filter_map(|(params, slot)| {
            Some(Instance { template: slot.loaded.get()?.template, params: params.to_vec() })
        });
        let mut instances: Vec<_> = instances.collect();
        instances.sort_by_cached_key(Instance::to_string);
        instances
    }

    pub fn compilations(&self) -> usize {
        self.compilations.load(Ordering::Relaxed)
    }

    fn slot(&self, template: &'static Template, params: &[Param]) -> &'static Slot {
        let key = ptr::from_ref(template).addr();
        if let Some(slot) = self.slots.read().get(&key).and_then(|instances| instances.get(params)) {
            return slot;
        }
        self.slots.write().entry(key).or_default().entry(params.into()).or_insert_with(|| Box::leak(Box::default()))
    }
}
