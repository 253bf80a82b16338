//! What shows only in a fresh process with a home of its own: the disk cache, the search for compilers, and the pool.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use lowbit_gpu::{Arch, Gpu, Result, compile, compile_with_hiprtc};
use tempfile::TempDir;

use crate::support::{ADD, REPORT, Tests, Words, add, download, open, tests, upload};

pub const TESTS: Tests<Home> = tests![
    two_processes_fill_one_cache,
    a_damaged_entry_is_replaced,
    a_cache_that_cannot_be_written_costs_only_time,
    a_missing_compiler_says_how_to_get_it,
    the_pool_can_be_turned_off,
    a_dropped_buffer_is_out_of_bounds,
];

const JOB: &str = "LOWBIT_TEST_JOB";

/// In a process that one of these tests started, does its job and prints the outcome.
pub fn run_as_child() -> Option<ExitCode> {
    let outcome = match env::var(JOB).ok()?.as_str() {
        "simulate" => run("sim:sm_80"),
        "use a dropped buffer" => use_a_dropped_buffer(),
        "run beside another library" => {
            // SAFETY: the stand-in's initialisers have no preconditions.
            let _runtime = unsafe { libloading::Library::new(env::var_os("OTHER_RUNTIME")?) }.ok()?;
            run("hip:2")
        }
        "list AMD GPUs" => Gpu::hip_ordinals().map(|ordinals| format!("{ordinals:?}")),
        "compile for gfx950" => {
            compile_with_hiprtc(Arch::named("gfx950").unwrap(), &REPORT, &[]).map(|_| "compiled".into())
        }
        gpu if gpu.starts_with("hip:") => run(gpu),
        _ => Arch::named("sm_80").and_then(|arch| compile(arch, &REPORT, &[])).map(|_| "compiled".into()),
    };
    print!("{}", outcome.unwrap_or_else(|error| error.to_string()));
    Some(ExitCode::SUCCESS)
}

fn run(device: &str) -> Result<String> {
    let gpu = open(device)?;
    let stream = gpu.stream()?;
    let x = upload(&stream, &[1u32]);
    add(&stream, 1, &x, &x)?;
    add(&stream, 1, &x, &x)?;
    assert_eq!(download(&stream, &x), [3]);
    let (free, total) = gpu.memory()?;
    Ok(format!("{} compiled, {} bytes reserved", gpu.compilations(), total - free))
}

/// It needs the process to itself: another test's buffer could take the dropped one's place, and be written to.
fn use_a_dropped_buffer() -> Result<String> {
    let gpu = Gpu::sim("sm_80")?;
    let stream = gpu.stream()?;
    let gone = stream.output(&stream.alloc(4)?, 0);
    let args = Words { x: gone.into(), y: gone, len: 1 };
    // SAFETY: the simulator stops the kernel before the access.
    unsafe { stream.launch(&gpu.kernel(&ADD, &[1.into()])?, 1, &args) }.map(|()| "it went unnoticed".into())
}

pub struct Home(TempDir);

impl Home {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(relative)
    }

    pub fn job(&self, job: &str) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(JOB, job).env("HOME", self.0.path()).stdout(Stdio::piped());
        for inherited in ["LOWBIT_CACHE", "XDG_CACHE_HOME", "LOWBIT_POOL"] {
            command.env_remove(inherited);
        }
        command
    }

    fn entries(&self) -> Vec<PathBuf> {
        fs::read_dir(self.path(".cache/lowbit/kernels")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

#[track_caller]
pub fn assert_says(command: &mut Command, words: &str) {
    let said = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(said.contains(words), "expected {words:?} in {said:?}");
}

fn two_processes_fill_one_cache(home: &Home) {
    for child in [(); 2].map(|()| home.job("simulate").spawn().unwrap()) {
        assert!(child.wait_with_output().unwrap().stdout.ends_with(b"reserved"));
    }
    assert_eq!(home.entries().len(), 2, "the simulator's library and one kernel");
    assert_says(&mut home.job("simulate"), "0 compiled");
}

fn a_damaged_entry_is_replaced(home: &Home) {
    assert_says(&mut home.job("simulate"), "1 compiled");
    for entry in home.entries() {
        let bytes = fs::read(&entry).unwrap();
        fs::write(entry, &bytes[..bytes.len() / 2]).unwrap();
    }
    assert_says(&mut home.job("simulate"), "1 compiled");
    assert_says(&mut home.job("simulate"), "0 compiled");
}

fn a_cache_that_cannot_be_written_costs_only_time(home: &Home) {
    // A file in the folder's place stops even the superuser, whom permissions would not.
    fs::write(home.path(".cache"), "").unwrap();
    assert_says(&mut home.job("simulate"), "1 compiled");
}

fn a_missing_compiler_says_how_to_get_it(home: &Home) {
    fs::write(home.path("libnvrtc.so.13"), "not a library").unwrap();
    for place in [home.path(""), home.path("absent")] {
        assert_says(home.job("compile").env("LOWBIT_NVRTC", place), "pip install");
    }
    assert_says(home.job("simulate").env("LOWBIT_CLANG", home.path("absent")), "apt install clang");
    assert_says(home.job("simulate").env_remove("LOWBIT_CLANG").env("PATH", home.path("")), "clang++ was not found");
}

fn the_pool_can_be_turned_off(home: &Home) {
    assert_says(home.job("simulate").env("LOWBIT_POOL", "off"), ", 4 bytes reserved");
}

fn a_dropped_buffer_is_out_of_bounds(home: &Home) {
    assert_says(&mut home.job("use a dropped buffer"), "out of bounds");
}
