//! The HIP driver without a GPU: against ROCm's headers, its real libraries, and tests/hip_stand_in.cpp.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::processes::{Home, assert_says};
use crate::support::{Tests, tests};

type Folders = Vec<PathBuf>;

/// Each list needs the folders that a variable names.
pub const TESTS: [(&str, Tests<Folders>); 3] = [
    ("LOWBIT_TEST_ROCM_HEADERS", tests![the_binding_agrees_with_the_headers]),
    ("LOWBIT_ROCM", tests![the_real_runtime_counts_its_gpus, hiprtc_is_not_asked_for_what_would_crash_it]),
    (
        "LOWBIT_TEST_STAND_IN",
        tests![
            discrete_gpus_come_first,
            each_gpu_runs_or_says_why_not,
            missing_parts_are_named,
            a_loaded_runtime_is_the_one_that_is_bound,
            the_wheel_is_found
        ],
    ),
];

/// The compiler's complaints about assertions that follow a header.
fn complaints(folder: &Path, header: &str, assertions: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("#include <stdlib.h>\n#define const\n#include <{header}>\n{assertions}")).unwrap();
    let mut clang = Command::new(env::var_os("LOWBIT_CLANG").unwrap_or("clang++".into()));
    clang.args(["-x", "c", "-fsyntax-only", "-w", "-D__HIP_PLATFORM_AMD__", "-I"]).arg(folder).arg(file.path());
    let output = clang.output().unwrap();
    assert_eq!(output.status.success(), output.stderr.is_empty());
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn the_binding_agrees_with_the_headers(folders: &Folders) {
    for (header, assertions) in ["hip/hip_runtime_api.h", "hip/hiprtc.h"].into_iter().zip(lowbit_gpu::rocm_assertions())
    {
        let folders: Vec<_> = folders.iter().filter(|folder| folder.join(header).exists()).collect();
        assert!(!folders.is_empty(), "no folder has {header}");
        for folder in folders {
            let said = complaints(folder, header, &assertions);
            assert!(said.is_empty(), "{said}");
            for (right, wrong) in [("size_t*)", "int*)"), ("== 0,", "== 1,")] {
                let said = complaints(folder, header, &assertions.replacen(right, wrong, 1));
                assert!(said.contains("static assertion failed"), "`{wrong}` went unnoticed: {said}");
            }
        }
    }
}

fn the_real_runtime_counts_its_gpus(_: &Folders) {
    assert_says(&mut Home::new().job("hip:999"), "there is no GPU 999: the driver reports");
}

fn hiprtc_is_not_asked_for_what_would_crash_it(_: &Folders) {
    let said = String::from_utf8(Home::new().job("compile for gfx950").output().unwrap().stdout).unwrap();
    assert!(said == "compiled" || said.contains("too old for gfx950: install ROCm 7.0"), "{said:?}");
}

fn discrete_gpus_come_first(stand_in: &Folders) {
    assert_says(Home::new().job("list AMD GPUs").env("LOWBIT_ROCM", &stand_in[0]), "[2, 3, 1]");
}

fn each_gpu_runs_or_says_why_not(stand_in: &Folders) {
    let home = Home::new();
    for (gpu, words) in [
        ("hip:0", "Stand-in (gfx90c) does not support lowbit's kernels"),
        ("hip:1", "1 compiled"),
        ("hip:2", "1 compiled"),
        ("hip:2", "0 compiled"),
        ("hip:3", "the hiprtc of ROCm 6.3 is too old for gfx950"),
        ("hip:4", "Stand-in (gfx906) does not support lowbit's kernels"),
        ("hip:5", "there is no GPU 5: the driver reports 5"),
    ] {
        assert_says(home.job(gpu).env("LOWBIT_ROCM", &stand_in[0]), words);
    }
}

fn missing_parts_are_named(stand_in: &Folders) {
    let home = Home::new();
    let says = |words| assert_says(home.job("hip:2").env("LOWBIT_ROCM", home.path("")), words);
    says("(LOWBIT_ROCM)");
    fs::write(home.path("libamdhip64.so"), "not a library").unwrap();
    says("cannot be loaded");
    let mut library = fs::read(stand_in[0].join("libamdhip64.so")).unwrap();
    fs::write(home.path("libamdhip64.so"), &library).unwrap();
    says("cannot load hiprtc");
    let at = library.windows(6).position(|bytes| bytes == b"R0600\0").unwrap();
    library[at] = b'X';
    fs::write(home.path("libamdhip64.so"), &library).unwrap();
    says("lacks hipGetDevicePropertiesR0600");
}

/// Copies the stand-in into `folder`, under the names that ROCm of this major release has.
fn install(stand_in: &Folders, folder: &Path, major: u32) {
    fs::create_dir_all(folder).unwrap();
    let runtime = folder.join(format!("libamdhip64.so.{major}"));
    fs::copy(stand_in[0].join("libamdhip64.so"), &runtime).unwrap();
    fs::hard_link(runtime, folder.join(format!("libhiprtc.so.{major}"))).unwrap();
}

fn a_loaded_runtime_is_the_one_that_is_bound(stand_in: &Folders) {
    let home = Home::new();
    install(stand_in, &home.path("torch"), 6);
    // The system's runtime would be found first, and has no compiler.
    install(stand_in, &home.path("system"), 7);
    fs::remove_file(home.path("system/libhiprtc.so.7")).unwrap();
    for (job, words) in [("hip:2", "cannot load hiprtc"), ("run beside another library", "1 compiled")] {
        let mut job = home.job(job);
        job.env_remove("LOWBIT_ROCM").env("LD_LIBRARY_PATH", home.path("system"));
        assert_says(job.env("OTHER_RUNTIME", home.path("torch/libamdhip64.so.6")), words);
    }
}

fn the_wheel_is_found(stand_in: &Folders) {
    let home = Home::new();
    install(stand_in, &home.path("lib/python3.12/site-packages/_rocm_sdk_core/lib"), 7);
    assert_says(home.job("hip:2").env_remove("LOWBIT_ROCM").env("VIRTUAL_ENV", home.path("")), "1 compiled");
}
