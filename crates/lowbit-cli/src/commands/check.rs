use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::Mutex;
use std::thread;

use anyhow::{Result, ensure};
use lowbit::check::{Case, Outcome, cases};
use lowbit::{Device, DeviceKind};

use crate::args::{DeviceArg, heading};

/// More cases at once would only fill a small GPU's memory.
const MAX_JOBS: usize = 8;

/// Hold every op on a device against a plain f64 reference
#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Leave out the cases whose names contain this
    #[arg(long, value_name = "FILTER", value_delimiter = ',')]
    skip: Vec<String>,
    /// Draw other inputs, and in the `sweep` cases other shapes
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u32,
    /// Run the cases with this many seeds in turn
    #[arg(long, value_name = "N", default_value = "1")]
    rounds: NonZeroU32,
    /// Print the cases' names without running them
    #[arg(long)]
    list: bool,
    /// How many cases to run at once [default: 1 on the CPU, and otherwise the cores, up to 8]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    #[command(flatten)]
    device: DeviceArg,
}

#[derive(Default)]
pub struct Tally {
    pub passed: usize,
    pub skipped: usize,
    /// The name of each, and its cause.
    pub failed: Vec<(String, String)>,
}

pub fn run(args: Args) -> Result<()> {
    let cases = select(&args)?;
    if args.list {
        return Ok(cases.iter().try_for_each(|case| writeln!(io::stdout(), "{}", case.name()))?);
    }
    let device = args.device.open()?;
    writeln!(io::stdout(), "{}", heading(&device))?;

    let seeds = (u64::from(args.seed)..).take(args.rounds.get() as usize);
    let runs = seeds.flat_map(|seed| cases.iter().map(move |case| (case, seed)));
    let most_jobs = cases.len() * args.rounds.get() as usize;
    let jobs = args.jobs.map_or(default_jobs(&device)?, NonZeroUsize::get).min(most_jobs);
    let tally = run_cases(&device, runs, jobs, |line| writeln!(io::stdout(), "{line}"))?;

    let Tally { passed, skipped, failed } = tally;
    writeln!(io::stdout(), "{passed} passed, {} failed, {skipped} skipped", failed.len())?;
    let names = Vec::from_iter(failed.into_iter().map(|(name, _)| name));
    ensure!(names.is_empty(), "failed on {device}: {}", names.join(", "));
    ensure!(passed > 0, "none of these cases can run on {device}");
    Ok(())
}

/// The CPU's ops use every core already; for any other device the cores compile kernels.
pub fn default_jobs(device: &Device) -> io::Result<usize> {
    Ok(if device.kind() == DeviceKind::Cpu { 1 } else { thread::available_parallelism()?.get().min(MAX_JOBS) })
}

/// Runs each case with its seed, `jobs` at once, and gives `print` its line as it ends.
pub fn run_cases<'a>(
    device: &Device,
    runs: impl Iterator<Item = (&'a Case, u64)> + Send,
    jobs: usize,
    print: impl Fn(&str) -> io::Result<()> + Sync,
) -> Result<Tally> {
    let queue = Mutex::new(runs);
    let tally = Mutex::new(Tally::default());
    let next = || queue.lock().expect("no holder panics").next();
    let work = || -> io::Result<()> {
        while let Some((case, seed)) = next() {
            let outcome = case.run_seeded(device, seed);
            let name = if seed == 0 { case.name().to_owned() } else { format!("{} --seed {seed}", case.name()) };
            let line = tally.lock().expect("no holder panics").add(&name, outcome);
            print(&line)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a case catches its own panic"))
    })?;
    Ok(tally.into_inner()?)
}

fn select(Args { filters, skip, .. }: &Args) -> Result<Vec<Case>> {
    let matches = |case: &Case, filter: &String| case.name().contains(&filter.to_ascii_lowercase());
    let mut cases = cases();
    for filter in filters {
        ensure!(cases.iter().any(|case| matches(case, filter)), "no case matches `{filter}`; --list names them");
    }
    cases.retain(|case| filters.is_empty() || filters.iter().any(|filter| matches(case, filter)));
    cases.retain(|case| !skip.iter().any(|filter| matches(case, filter)));
    ensure!(!cases.is_empty(), "--skip leaves no case");
    Ok(cases)
}

impl Tally {
    /// Counts a case, and gives its line of the report.
    fn add(&mut self, name: &str, outcome: Outcome) -> String {
        match outcome {
            Outcome::Passed { error } => {
                self.passed += 1;
                format!("ok      {name:<48} error {error:.1e}")
            }
            Outcome::Skipped(reason) => {
                self.skipped += 1;
                format!("skipped {name:<48} {reason}")
            }
            failure => {
                let reason = if let Outcome::Failed(reason) = failure { reason } else { format!("{failure:?}") };
                let line = format!("FAILED  {name:<48} {reason}");
                self.failed.push((name.to_owned(), reason));
                line
            }
        }
    }
}
