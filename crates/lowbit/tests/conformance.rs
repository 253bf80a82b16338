//! The conformance suite on the CPU and the simulated GPUs, or on the devices that `LOWBIT_TEST_DEVICE` lists.

use std::process::ExitCode;
use std::sync::Arc;

use libtest_mimic::{Arguments, Completion, Trial};
use lowbit::Device;
use lowbit::check::{Outcome, cases};

fn main() -> lowbit::Result<ExitCode> {
    let names = std::env::var("LOWBIT_TEST_DEVICE").unwrap_or_else(|_| "cpu,sim:sm_80,sim:gfx942".to_owned());
    let cases: Vec<_> = cases().into_iter().map(Arc::new).collect();
    let mut trials = Vec::new();
    for name in names.split(',') {
        let device: Device = name.parse()?;
        for case in &cases {
            let (case, device) = (case.clone(), device.clone());
            trials.push(Trial::ignorable_test(format!("{device}/{}", case.name()), move || match case.run(&device) {
                Outcome::Passed { .. } => Ok(Completion::Completed),
                Outcome::Skipped(reason) => Ok(Completion::ignored_with(reason)),
                other => Err(format!("{other:?}").into()),
            }));
        }
    }
    Ok(libtest_mimic::run(&Arguments::from_args(), trials).exit_code())
}
