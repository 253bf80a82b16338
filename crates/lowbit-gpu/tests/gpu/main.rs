//! The runtime and the device primitives, on both simulated cards and on the card that `LOWBIT_TEST_DEVICE` names.

mod compilers;
mod graphs;
mod mistakes;
mod primitives;
mod processes;
mod streams;
mod support;

use std::env;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use lowbit_gpu::{Arch, Error, Gpu, compile};

fn main() -> ExitCode {
    if let Some(code) = processes::run_as_child() {
        return code;
    }
    let (no_clang, no_nvrtc) = (lacks_compiler("gfx942", "LOWBIT_CLANG"), lacks_compiler("sm_80", "LOWBIT_NVRTC"));
    let mut trials = Vec::new();
    let mut add = |name: String, ignored: bool, test: Box<dyn FnOnce() + Send>| {
        let run = || {
            test();
            Ok(())
        };
        trials.push(Trial::test(name, run).with_ignored_flag(ignored));
    };

    let everywhere = [streams::TESTS, graphs::TESTS, primitives::TESTS].concat();
    for &(name, test) in &everywhere {
        add(format!("card::{name}"), card_ordinal().is_none(), Box::new(move || test(&card())));
    }
    for arch in ["sm_80", "gfx942"] {
        for &(name, test) in everywhere.iter().chain(mistakes::TESTS) {
            add(format!("sim_{arch}::{name}"), no_clang, Box::new(move || test(&Gpu::sim(arch).unwrap())));
        }
    }
    for arch in Arch::ALL {
        let ignored = if arch.name.starts_with("gfx") { no_clang } else { no_nvrtc };
        for &(name, test) in compilers::TESTS {
            add(format!("compile_{}::{name}", arch.name), ignored, Box::new(move || test(arch)));
        }
    }
    for &(name, test) in processes::TESTS {
        add(format!("process::{name}"), no_clang, Box::new(move || test(&processes::Home::new())));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// A compiler that the user has named is never taken for missing: its tests run, and fail.
fn lacks_compiler(arch: &str, variable: &str) -> bool {
    env::var_os(variable).is_none()
        && matches!(compile(Arch::named(arch).unwrap(), &support::REPORT, &[]), Err(Error::NoCompiler(_)))
}

/// The first card in `LOWBIT_TEST_DEVICE`, a list of devices.
fn card_ordinal() -> Option<usize> {
    let names = env::var("LOWBIT_TEST_DEVICE").ok()?;
    Some(names.split(',').find_map(|name| name.strip_prefix("cuda:"))?.parse().expect("a card is spelled cuda:N"))
}

fn card() -> Gpu {
    Gpu::cuda(card_ordinal().expect("LOWBIT_TEST_DEVICE names no card")).unwrap()
}
