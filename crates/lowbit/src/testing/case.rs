//! A conformance case, and what it needs of a device.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Random, Trial};
use crate::cpu::simd::Isa;
use crate::stream::Queue;
use crate::{Device, Error, Result};

/// One check, named `op/what`. Its random inputs follow from its name.
pub struct Case {
    name: String,
    needs: Vec<Needs>,
    body: Box<Body>,
}

type Body = dyn Fn(&mut Trial) -> Result<()> + Send + Sync;

/// How a case went.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// Every comparison held.
    Passed {
        /// The largest relative error among them.
        error: f64,
    },
    /// What went wrong first.
    Failed(String),
    /// Why the case does not apply to the device.
    Skipped(&'static str),
}

/// What a case asks of a device.
#[derive(Clone, Copy)]
pub(crate) enum Needs {
    /// A GPU, real or simulated.
    Gpu,
    /// TMA, which the simulator lacks.
    Tma,
    /// Clusters of blocks, and with them TMA.
    Clusters,
    /// `wgmma`, and with it TMA and clusters.
    Wgmma,
    /// The vendor's BLAS library.
    Blas,
    /// The speed of real hardware.
    Hardware,
    /// Real hardware, or a user who has given a seed: simulating it takes minutes.
    Patience,
    /// The CPU, with the instruction set of this name, which the case's stream then uses.
    Instructions(&'static str),
}

/// A case that makes so many calls, of which `call` draws the shapes, types and layouts.
pub(crate) fn sweep(op: &str, calls: usize, call: fn(&mut Trial) -> Result<()>) -> Case {
    Case::new(format!("{op}/sweep"), move |trial| (0..calls).try_for_each(|_| call(trial))).needs(Needs::Patience)
}

/// The same device, which if it is simulated runs its waves in that order.
pub fn with_wave_order(device: &Device, order: lowbit_gpu::WaveOrder) -> Device {
    Device(device.0.as_ref().map(|gpu| gpu.with_wave_order(order)))
}

impl Case {
    pub(crate) fn new(
        name: impl Into<String>,
        body: impl Fn(&mut Trial) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), needs: Vec::new(), body: Box::new(body) }
    }

    pub(crate) fn needs(mut self, needs: Needs) -> Self {
        self.needs.push(needs);
        self
    }

    /// What filters are matched against.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Why the case does not apply to a device, if it does not.
    pub fn obstacle(&self, device: &Device, seed: u64) -> Option<&'static str> {
        let is_simulated = device.kind() == crate::DeviceKind::Simulator;
        let arch = device.0.as_ref().map(|gpu| gpu.arch());
        self.needs.iter().find_map(|needs| match (needs, &device.0) {
            (Needs::Gpu, None) => Some("needs a GPU"),
            (Needs::Tma, _) if !arch.is_some_and(|arch| arch.tma) => Some("needs a GPU with TMA"),
            (Needs::Clusters, _) if !arch.is_some_and(|arch| arch.clusters) => Some("needs a GPU with clusters"),
            (Needs::Wgmma, _) if !arch.is_some_and(|arch| arch.wgmma) => Some("needs a Hopper GPU"),
            (Needs::Blas, gpu) if gpu.as_ref().is_none_or(|gpu| gpu.blas() == Ok(None)) => {
                Some("needs the vendor's BLAS")
            }
            (Needs::Hardware, _) if is_simulated => Some("too large to simulate"),
            (Needs::Patience, _) if is_simulated && seed == 0 => Some("simulated only with a seed other than 0"),
            (Needs::Instructions(_), Some(_)) => Some("needs the CPU"),
            (Needs::Instructions(name), None) if Isa::named(name).is_none() => Some("the CPU lacks the instructions"),
            _ => None,
        })
    }

    /// Runs the case on a stream of its own.
    pub fn run(&self, device: &Device) -> Outcome {
        self.run_seeded(device, 0)
    }

    /// The same with other random inputs for each seed but 0, and in a `sweep` case with other shapes too.
    pub fn run_seeded(&self, device: &Device, seed: u64) -> Outcome {
        if let Some(obstacle) = self.obstacle(device, seed) {
            return Outcome::Skipped(obstacle);
        }
        let attempt = || {
            let mut stream = device.stream()?;
            for needs in &self.needs {
                if let (Needs::Instructions(name), Queue::Cpu(cpu)) = (needs, &mut stream.queue) {
                    cpu.isa = Isa::named(name).expect("or it would be an obstacle");
                }
            }
            let mut trial = Trial::new(&stream, Random::seeded(&self.name, seed));
            trial.random.hollow = device.0.as_ref().is_some_and(|gpu| gpu.driver() == lowbit_gpu::Driver::Survey);
            (self.body)(&mut trial)?;
            stream.synchronize()?;
            Ok(trial.outcome())
        };
        match catch_unwind(AssertUnwindSafe(attempt)) {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(Error::OutOfMemory { .. })) if self.needs.iter().any(|needs| matches!(needs, Needs::Hardware)) => {
                Outcome::Skipped("needs more free memory")
            }
            Ok(Err(error)) => Outcome::Failed(error.to_string()),
            Err(_) => Outcome::Failed("panicked".to_owned()),
        }
    }
}
