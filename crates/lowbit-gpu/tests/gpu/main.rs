//! The runtime and the device primitives, on the simulated GPUs and on the GPU that `LOWBIT_TEST_DEVICE` names.

mod borrowed;
mod builtins;
mod compilers;
mod graphs;
mod hip;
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
    let no_clang = lacks_compiler("gfx942", "LOWBIT_CLANG");
    let mut trials = Vec::new();
    let mut add = |name: String, ignored: bool, test: Box<dyn FnOnce() + Send>| {
        let run = || {
            test();
            Ok(())
        };
        trials.push(Trial::test(name, run).with_ignored_flag(ignored));
    };

    let everywhere = [streams::TESTS, graphs::TESTS, primitives::TESTS].concat();
    for &(name, test) in everywhere.iter().chain(borrowed::TESTS) {
        add(format!("on_gpu::{name}"), gpu_name().is_none(), Box::new(move || test(&gpu())));
    }
    for &(name, test) in primitives::MXFP4_TESTS {
        let suits = gpu_name().is_some() && gpu().arch().name == "gfx950";
        add(format!("on_gpu::{name}"), !suits, Box::new(move || test(&gpu())));
    }
    for &(name, test) in primitives::FP8_TESTS {
        let suits = gpu_name().is_some() && gpu().arch().fp8 && gpu().arch().name.starts_with("sm_");
        add(format!("on_gpu::{name}"), !suits, Box::new(move || test(&gpu())));
    }
    for arch in Arch::ALL {
        // The runtime is the same for all, so one of each family stands for the rest.
        let tests = match arch.name {
            "sm_80" | "gfx942" => [&everywhere[..], mistakes::TESTS].concat(),
            "gfx1100" => [primitives::TESTS, mistakes::TESTS, builtins::TESTS].concat(),
            "gfx950" => [primitives::TESTS, primitives::MXFP4_TESTS].concat(),
            "sm_89" => [primitives::TESTS, primitives::FP8_TESTS].concat(),
            // These have the primitives of sm_80 or of sm_89.
            "sm_86" | "sm_90a" | "sm_100" | "sm_120" => Vec::new(),
            _ => primitives::TESTS.to_vec(),
        };
        for (name, test) in tests {
            add(format!("sim_{}::{name}", arch.name), no_clang, Box::new(move || test(&Gpu::sim(arch.name).unwrap())));
        }
    }
    for arch in Arch::ALL {
        let ignored = if arch.name.starts_with("gfx") { no_clang } else { lacks_compiler(arch.name, "LOWBIT_NVRTC") };
        let count = if ["sm_80", "sm_90a", "gfx942"].contains(&arch.name) { compilers::TESTS.len() } else { 1 };
        for &(name, test) in &compilers::TESTS[..count] {
            add(format!("compile_{}::{name}", arch.name), ignored, Box::new(move || test(arch)));
        }
    }
    for &(name, test) in processes::TESTS {
        add(format!("process::{name}"), no_clang, Box::new(move || test(&processes::Home::new())));
    }
    for (variable, tests) in hip::TESTS {
        for &(name, test) in tests {
            let paths = env::var_os(variable).map(|list| Vec::from_iter(env::split_paths(&list)));
            add(format!("hip::{name}"), paths.is_none(), Box::new(move || test(&paths.unwrap_or_default())));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// A compiler that the user has named is never taken for missing: its tests run, and fail.
fn lacks_compiler(arch: &str, variable: &str) -> bool {
    env::var_os(variable).is_none()
        && matches!(compile(Arch::named(arch).unwrap(), &support::REPORT, &[]), Err(Error::NoCompiler(_)))
}

/// The first GPU in `LOWBIT_TEST_DEVICE`, a list of devices.
fn gpu_name() -> Option<String> {
    let names = env::var("LOWBIT_TEST_DEVICE").ok()?;
    names.split(',').find(|name| name.starts_with("cuda:") || name.starts_with("hip:")).map(Into::into)
}

fn gpu() -> Gpu {
    support::open(&gpu_name().expect("LOWBIT_TEST_DEVICE names no GPU")).unwrap()
}
