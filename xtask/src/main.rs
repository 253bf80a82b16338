//! The project's checks. Each command first installs the tools that it needs.

mod lint;
mod llama_cpp;
mod neon;
mod peers;
mod python;
mod rocm;
mod shell;
mod tools;
mod vllm;

use std::env;
use std::process::{Command, ExitCode};
use std::time::Instant;

use self::shell::{Result, cargo, children_cpu_seconds, root, run, target};
use self::tools::Tools;

const USAGE: &str = "usage: cargo xtask COMMAND

  test [--seed N]        every lint and test, with a seeded sample of the simulating and compiling
  test --all             the same with nothing left out, which takes hours
  kernels [ARCH [NAME]]  compile the kernels, print their registers and shared memory, and fail on a spill
  llama-cpp              hold GGUF files against llama.cpp: it runs lowbit's, and lowbit runs its converter's
  vllm                   test the plugin in a CPU build of vLLM, which takes 7 GB
  neon                   the conformance suite for AArch64, in QEMU
  peers cpu MODEL.gguf…  time lowbit and llama.cpp in turn, and compare their peak memory and perplexity
      --json               print a line of JSON for each model
      --threads N          [default: the physical cores that the process may use]
      --rounds N           [default: 7]
      --text FILE          the prompt, and what perplexity is measured on [default: LICENSE-APACHE]
      --chunks N           of 512 tokens, for perplexity; 0 leaves it out [default: 4]
  peers gpu [SUITE…]     run `lowbit bench` with these arguments, and ggml, Humming, cuBLAS and PyTorch on its cases
  peers models [MODEL…]  time whole models of random weights in lowbit and llama.cpp, on an NVIDIA GPU";

fn main() -> ExitCode {
    let args: Vec<_> = env::args().skip(1).collect();
    let result = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["test"] => test(Some("1")),
        ["test", "--seed", seed] => test(Some(seed)),
        ["test", "--all"] => test(None),
        ["kernels", ref filters @ ..] if filters.len() <= 2 => kernels(filters),
        ["peers", "cpu", ref args @ ..] => peers::compare_models(args),
        ["peers", "gpu", ref args @ ..] => peers::compare_kernels(args),
        ["peers", "models", ref models @ ..] => peers::compare_models_on_gpu(models),
        ["llama-cpp"] => install().and_then(|tools| against_llama_cpp(&tools)),
        ["vllm"] => install().and_then(|tools| vllm::test(&tools)),
        ["neon"] => neon::test(),
        _ => Err(USAGE.into()),
    };
    if let Err(error) = &result {
        eprintln!("error: {error}");
    }
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

const KERNELS: &[&str] = &["test", "--workspace", "--test", "kernels", "--"];

fn kernels(filters: &[&str]) -> Result<()> {
    let tools = install()?;
    run(cargo(KERNELS).args(filters).envs(tools.variables))
}

/// What is run through the HIP driver: the runtime's own tests, groups, `lowbit tune`, and from the suite matmuls,
/// graphs and a fault.
const THROUGH_HIP: [(&str, &str); 8] = [
    ("gpu", "on_gpu::"),
    ("group", "--ignored"),
    ("link", "two_processes"),
    ("cli", "--ignored"),
    ("conformance", "linear/edge/identity"),
    ("conformance", "under-a-graph"),
    ("conformance", "embedding/bad-id"),
    ("conformance", "matmul/library"),
];

/// What the oldest NVRTC compiles: every template for Hopper, and as PTX the GEMMs for a GPU that it does not know.
const WITH_OLDEST_NVRTC: [&[&str]; 2] = [&["sm_90a"], &["sm_120", "Portable"]];

/// The tests that hold tokenizers, templates and the hub's cache against the Python libraries that define them.
const AGAINST_TRANSFORMERS: &[&str] = &["test", "--workspace", "--test", "text", "--", "--ignored"];

/// The runner's tests that take long, or need more than the rest. A filter follows.
const RUNNER: &[&str] = &["test", "--workspace", "--test", "runner", "--", "--ignored"];

fn against_llama_cpp(tools: &Tools) -> Result<()> {
    let python = python::interpreter(&tools.venv, &tools.target)?;
    let llama_cpp = llama_cpp::variables(&tools.venv, &tools.target)?;
    run(cargo(&["test", "--workspace", "--lib", "--", "--ignored", "llama_cpp::"]).envs(llama_cpp.clone()))?;
    run(cargo(RUNNER).arg("llama_cpp::").env("LOWBIT_TEST_PYTHON", python).envs(llama_cpp))
}

fn test(seed: Option<&str>) -> Result<()> {
    let mut stages = Stages::default();
    let tools = stages.time("tools", install)?;
    let stand_in = stages.time("stand-in", || tools.stand_in())?;
    let python = stages.time("torch", || python::interpreter(&tools.venv, &tools.target))?;
    let equip = |mut command: Command| {
        command.envs(tools.variables.clone()).env("LOWBIT_TEST_STAND_IN", &stand_in).env_remove("LOWBIT_TEST_SAMPLE");
        command.envs(seed.map(|seed| ("LOWBIT_TEST_SAMPLE", seed)));
        command.env("LOWBIT_TEST_DEVICE", env::var_os("LOWBIT_TEST_DEVICE").unwrap_or("cpu,sim".into()));
        command
    };
    let cargo = |args: &[&str]| equip(cargo(args));
    let through_hip = |(test, filter)| {
        let folders = [("LOWBIT_ROCM", stand_in.clone()), ("LOWBIT_CACHE", stand_in.join("kernels"))];
        run(cargo(&["test", "--workspace", "--test", test, "--", filter])
            .envs(folders)
            .env("LOWBIT_BLAS", stand_in.join("libhipblaslt.so"))
            .env("LOWBIT_TEST_DEVICE", "hip:2"))
    };
    let with_oldest_nvrtc = |filters: &[&str]| {
        run(cargo(KERNELS).arg("--only-compile").args(filters).env("LOWBIT_NVRTC", tools.oldest_nvrtc()?))
    };
    stages.time("lints", || lint::run_all(&tools.venv))?;
    stages.time("build", || run(&mut cargo(&["build", "--workspace", "--lib", "--tests", "--examples"])))?;
    let results = [
        stages.time("tests", || run(&mut cargo(&["test", "--workspace", "--no-fail-fast"]))),
        stages.time("hip", || THROUGH_HIP.into_iter().try_for_each(through_hip)),
        stages.time("python", || run(&mut equip(python::pytest(&python, &tools.target)?))),
        stages.time("text", || run(cargo(AGAINST_TRANSFORMERS).env("LOWBIT_TEST_PYTHON", &python))),
        stages.time("families", || {
            run(cargo(RUNNER).args(["families::cpu", "makers::an_adapter"]).env("LOWBIT_TEST_PYTHON", &python))
        }),
        stages.time("kernels", || run(&mut cargo(KERNELS))),
        stages.time("oldest", || WITH_OLDEST_NVRTC.into_iter().try_for_each(with_oldest_nvrtc)),
    ];
    let slowest = seed.is_none().then(|| {
        let simulated = ["simulated_smollm2", "families::simulated"];
        [
            stages.time("models", || run(cargo(RUNNER).args(simulated).env("LOWBIT_TEST_PYTHON", &python))),
            stages.time("llama", || against_llama_cpp(&tools)),
            stages.time("makers", || {
                let makers = python::makers(&python, &tools.target)?;
                run(cargo(RUNNER)
                    .args(["makers::", "--skip", "an_adapter"])
                    .env("LOWBIT_TEST_PYTHON", &python)
                    .env("PYTHONPATH", makers))
            }),
            stages.time("vllm", || vllm::test(&tools)),
            stages.time("neon", neon::test),
        ]
    });
    results.into_iter().chain(slowest.into_iter().flatten()).collect()
}

fn install() -> Result<Tools> {
    env::set_current_dir(root())?;
    Tools::install(&target()?)
}

/// Prints how each stage went when it is dropped.
#[derive(Default)]
struct Stages(Vec<String>);

impl Stages {
    fn time<T>(&mut self, name: &str, stage: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let cpu_before = children_cpu_seconds();
        let result = stage();
        let wall = start.elapsed().as_secs();
        let cpu = children_cpu_seconds() - cpu_before;
        let verdict = if result.is_ok() { "ok" } else { "FAILED" };
        self.0.push(format!("{name:8} {wall:5} s, {cpu:5} s of CPU  {verdict}"));
        result
    }
}

impl Drop for Stages {
    fn drop(&mut self) {
        eprintln!("\n{}", self.0.join("\n"));
    }
}
