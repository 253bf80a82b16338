//! Threads that share out the tasks of one op after another.
//!
//! The caller works too, and waits only for tasks that were begun, never for a worker as such. So a worker that is
//! asleep, or that the system has set aside, holds nobody up.

use std::any::Any;
use std::cell::OnceCell;
use std::hint::spin_loop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long a worker stays awake with nothing to do: longer than the gap between two ops, or two tokens.
const SPIN_TIME: Duration = Duration::from_millis(1);
/// Polls between two offers of the core to another thread.
const SPINS: usize = 1024;

/// It is not `Sync`, so it has one job at a time and a task cannot start another.
pub(super) struct Pool {
    threads: usize,
    board: Arc<Board>,
    /// Started by the first job that can use them.
    workers: OnceCell<Vec<Thread>>,
}

/// What the caller and the workers share.
#[derive(Default)]
#[repr(align(128))]
struct Board {
    /// Tasks that nobody has begun. Whoever takes it down from above zero owns one.
    unclaimed: AtomicIsize,
    /// Tasks that have not ended. `job` is valid while there are any.
    unfinished: AtomicUsize,
    job: AtomicPtr<Job<'static>>,
    sleepers: AtomicUsize,
    closed: AtomicBool,
}

struct Job<'a> {
    tasks: usize,
    work: &'a (dyn Fn(usize, usize) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// `threads` counts the caller's.
    pub fn new(threads: usize) -> Self {
        Self { threads, board: Arc::default(), workers: OnceCell::new() }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `work` once for each of `0..tasks`, with the number of its thread, which is 0 for the caller. A panic in
    /// one is resumed here after all have ended.
    pub fn run(&self, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
        if tasks <= 1 || self.threads <= 1 {
            return (0..tasks).for_each(|task| work(task, 0));
        }
        let board = &*self.board;
        let workers = self.workers.get_or_init(|| self.spawn());
        let job = Job { tasks, work, panic: Mutex::new(None) };
        board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        board.unfinished.store(tasks, Relaxed);
        board.unclaimed.store(tasks.try_into().expect("tasks count things in memory"), SeqCst);
        if board.sleepers.load(SeqCst) > 0 {
            workers.iter().for_each(Thread::unpark);
        }
        board.drain(0);
        while !poll(|| board.unfinished.load(Acquire) == 0) {
            thread::yield_now();
        }
        if let Ok(Some(panic)) = job.panic.into_inner() {
            resume_unwind(panic);
        }
    }

    /// If the system refuses a thread, the others do its share.
    fn spawn(&self) -> Vec<Thread> {
        let spawn = |index| {
            let board = self.board.clone();
            thread::Builder::new().name(format!("lowbit-{index}")).spawn(move || board.serve(index)).ok()
        };
        (1..self.threads).map_while(spawn).map(|handle| handle.thread().clone()).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        self.workers.get().into_iter().flatten().for_each(Thread::unpark);
    }
}

impl Board {
    fn has_work(&self) -> bool {
        self.unclaimed.load(SeqCst) > 0
    }

    /// Runs tasks until none is left to begin.
    fn drain(&self, thread: usize) {
        while let Ok(left @ 1..) = usize::try_from(self.unclaimed.fetch_sub(1, Acquire)) {
            // SAFETY: the claim makes one task ours, and `run` keeps the job alive and posted until that task ends.
            let job = unsafe { &*self.job.load(Relaxed) };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (job.work)(job.tasks - left, thread)))
                && let Ok(mut first) = job.panic.lock()
            {
                first.get_or_insert(panic);
            }
            self.unfinished.fetch_sub(1, Release);
        }
    }

    fn serve(&self, index: usize) {
        let mut idle_since = None;
        while !self.closed.load(SeqCst) {
            if poll(|| self.has_work()) {
                self.drain(index);
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN_TIME {
                thread::yield_now();
            } else {
                // Either the caller sees this sleeper, or this sleeper sees the caller's job.
                self.sleepers.fetch_add(1, SeqCst);
                if !self.has_work() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                idle_since = None;
            }
        }
    }
}

/// Whether `ready` comes true within some microseconds.
fn poll(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        spin_loop();
    }
    false
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn each_task_runs_once(pool: &Pool, tasks: usize) {
        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(tasks, &|task, _| _ = runs[task].fetch_add(1, Relaxed));
        assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
    }

    #[test]
    fn pools_of_any_size_run_side_by_side() {
        thread::scope(|scope| {
            for threads in [1, 2, 3, 32] {
                let pool = Pool::new(threads);
                scope.spawn(move || (0..500).for_each(|job| each_task_runs_once(&pool, job % 41)));
            }
        });
    }

    #[test]
    fn workers_sleep_wake_and_leave() {
        let pool = Pool::new(3);
        let all_three = Barrier::new(3);
        for _ in 0..2 {
            let numbers = AtomicUsize::new(0);
            pool.run(3, &|_, thread| {
                numbers.fetch_add(1 << thread, Relaxed);
                all_three.wait();
            });
            assert_eq!(numbers.into_inner(), 0b111);
            while pool.board.sleepers.load(SeqCst) < 2 {
                thread::sleep(SPIN_TIME);
            }
        }
        let board = Arc::downgrade(&pool.board);
        drop(pool);
        while board.strong_count() > 0 {
            thread::sleep(SPIN_TIME);
        }
    }

    #[test]
    fn a_panic_on_any_thread_reaches_the_caller() {
        let pool = Pool::new(2);
        let both = Barrier::new(2);
        let fail = |_, _| {
            both.wait();
            panic!("on purpose")
        };
        let panic = catch_unwind(AssertUnwindSafe(|| pool.run(2, &fail))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"on purpose"));
        each_task_runs_once(&pool, 9);
    }
}
