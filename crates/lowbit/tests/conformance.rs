//! The conformance suite on the devices that `LOWBIT_TEST_DEVICE` lists, or else on the CPU and two simulated GPUs.
//!
//! In that list, `sim` stands for every architecture that can be simulated. A simulated GPU runs in both wave orders.

mod common;

use std::process::ExitCode;
use std::sync::Arc;

use libtest_mimic::{Arguments, Completion, Trial};
use lowbit::check::{Case, Outcome, cases, with_wave_order};
use lowbit::{Device, DeviceKind, Format};
use lowbit_gpu::{Arch, WaveOrder};

/// These differ from sm_80 only in how much shared memory they have, and in fp8 and FP4.
const LIKE_SM_80: [&str; 4] = ["sm_86", "sm_89", "sm_100", "sm_120"];
/// One for each dialect and tile of the fp8 matrix instruction.
const FP8: [&str; 4] = ["sm_89", "gfx942", "gfx950", "gfx1201"];

struct Run {
    device: Device,
    order: Option<WaveOrder>,
    case: Arc<Case>,
}

fn main() -> lowbit::Result<ExitCode> {
    let cases: Vec<_> = cases().into_iter().map(Arc::new).collect();
    let (mut real, mut simulated) = (Vec::new(), Vec::new());
    for device in devices()? {
        for case in &cases {
            let run = |order| Run { device: device.clone(), order, case: case.clone() };
            if device.kind() != DeviceKind::Simulator {
                real.push(run(None));
            } else if case.obstacle(&device, 0).is_none() {
                simulated.extend([Some(WaveOrder::Ascending), Some(WaveOrder::Descending)].map(run));
            }
        }
    }
    // Side by side, one order of a case would only wait while the other compiles its kernels.
    simulated.sort_by_key(|run| run.order == Some(WaveOrder::Descending));
    // Only the simulator is slow enough to need a sample.
    let trials = real.into_iter().chain(common::sample(simulated, Run::name, Run::tags)).map(|run| {
        Trial::ignorable_test(run.name(), move || match run.outcome() {
            Outcome::Passed { .. } => Ok(Completion::Completed),
            Outcome::Skipped(reason) => Ok(Completion::ignored_with(reason)),
            other => Err(format!("{other:?}").into()),
        })
    });
    Ok(libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code())
}

fn devices() -> lowbit::Result<Vec<Device>> {
    let list = std::env::var("LOWBIT_TEST_DEVICE").unwrap_or_else(|_| "cpu,sim:sm_80,sim:gfx942".to_owned());
    let named = |name: &str| match name {
        "sim" => {
            Arch::ALL.iter().filter(|arch| arch.can_be_simulated()).map(|arch| Device::simulator(arch.name)).collect()
        }
        _ => vec![name.parse()],
    };
    list.split(',').flat_map(named).collect()
}

impl Run {
    fn name(&self) -> String {
        let order = self.order.map(|order| format!("{order:?}/").to_lowercase()).unwrap_or_default();
        format!("{}/{order}{}", self.device, self.case.name())
    }

    fn outcome(&self) -> Outcome {
        self.case.run(&with_wave_order(&self.device, self.order.unwrap_or_default()))
    }

    /// A sample has every format by floats and by int8, half of the edge cases, each op for each vendor and in each order,
    /// and on each device both kinds of attention and a matmul with each matrix instruction.
    fn tags(&self) -> Vec<String> {
        let device = self.device.to_string();
        let order = self.order;
        let (op, what) = self.case.name().split_once('/').unwrap_or((self.case.name(), ""));
        let first = what.split('/').next().unwrap_or(what);
        let last = what.rsplit('/').next().unwrap_or(what);
        let mut tags = vec![
            format!("{device} in order {order:?}"),
            format!("{op} in order {order:?}"),
            format!("{op} on AMD: {}", device.contains("gfx")),
        ];
        match (op, first.parse::<Format>()) {
            ("linear", Ok(format)) if last == "int8" && what != first => tags.push(format!("int8 by {format}")),
            ("linear", Ok(format)) => tags.push(format!("a product with {format}")),
            ("dequantize" | "embedding" | "experts", Ok(format)) => tags.push(format!("another op with {format}")),
            _ => tags.extend(common::is_in_half(self.case.name()).then(|| self.case.name().into())),
        }
        if op == "rounded" && last == "fp8" && FP8.iter().any(|name| device.ends_with(name)) {
            tags.push(format!("fp8 on {device}"));
        }
        // Each tile holds a block's values in lanes of its own, and gfx950 has the instructions.
        if what == "mxfp4/calls" && FP8.iter().any(|name| device.ends_with(name)) {
            tags.push(format!("mxfp4 on {device}"));
        }
        // Without matrix cores, the order of a sum is the kernel's own.
        if what == "equal-tokens" && device.ends_with("sm_61") {
            tags.push("equal tokens by dot products".into());
        }
        if op == "rounded" && last == "mxfp4" && device.ends_with("sm_120") {
            tags.push(format!("the block-scaled mma on {first}"));
        }
        if !LIKE_SM_80.iter().any(|name| device.ends_with(name)) {
            match (op, first.parse::<Format>().is_ok() || first == "prefill", last) {
                ("linear", true, "bf16" | "f16" | "int8") => tags.push(format!("{last} on {device}")),
                ("attention", true, "bf16" | "f16") | ("linear-attention", _, "bf16" | "f16") => {
                    tags.push(format!("{op} on {device}"))
                }
                _ => {}
            }
        }
        tags
    }
}
