//! Compiling ahead of time what a program will launch.

use std::path::Path;

use lowbit_gpu::{Gpu, Target};
use rayon::prelude::*;

use crate::{Device, Result};

/// A device that stands for a GPU and runs nothing, so that the kernels asked of it can be compiled with no GPU.
pub struct Rehearsal {
    gpu: Gpu,
    target: Target,
}

impl Rehearsal {
    /// For a target such as `sm_90`, `gfx1101` or `sim:sm_80`, with `sm_count` SMs or else a typical GPU's.
    pub fn new(target: &str, sm_count: Option<u32>) -> Result<Self> {
        let target = Target::named(target)?;
        Ok(Self { gpu: target.survey(sm_count)?, target })
    }

    /// Where to run the program. All that it computes reads as zeros.
    pub fn device(&self) -> Device {
        Device(Some(self.gpu.clone()))
    }

    /// How many kernels have been asked for.
    pub fn kernels(&self) -> usize {
        self.gpu.instances().len()
    }

    /// Compiles them into `folder`, and calls `compiled` after each.
    pub fn save(&self, folder: &Path, compiled: impl Fn() + Sync) -> Result<()> {
        self.gpu
            .instances()
            .par_iter()
            .try_for_each(|kernel| Ok(self.target.save(kernel, folder).map(|()| compiled())?))
    }
}
