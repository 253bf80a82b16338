//! What loading holds beside the packed weights, which have mappings of their own and so are not counted. It is one
//! test in a program of its own, because it counts the allocations of every thread.

#[expect(dead_code, reason = "the runner's tests use the rest")]
#[path = "runner/tiny.rs"]
mod tiny;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lowbit::Device;
use lowbit_model::{Checkpoint, LoadOptions, Model, QuantizeOptions, quantize};
use serde_json::json;
use tiny::{Tiny, VOCAB};

struct Gauge {
    now: AtomicUsize,
    peak: AtomicUsize,
}

impl Gauge {
    const fn new() -> Self {
        Self { now: AtomicUsize::new(0), peak: AtomicUsize::new(0) }
    }

    fn add(&self, amount: usize) {
        self.peak.fetch_max(self.now.fetch_add(amount, Relaxed) + amount, Relaxed);
    }

    /// The most that it rises while `work` runs.
    fn rise<T>(&self, work: impl FnOnce() -> T) -> usize {
        let before = self.now.load(Relaxed);
        self.peak.store(before, Relaxed);
        work();
        self.peak.load(Relaxed) - before
    }
}

static BYTES: Gauge = Gauge::new();
static ALLOCATIONS: Gauge = Gauge::new();

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.add(layout.size());
        ALLOCATIONS.add(1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.now.fetch_sub(layout.size(), Relaxed);
        ALLOCATIONS.now.fetch_sub(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

const TOKENS: usize = 20_000;
const WIDTH: usize = 128;

#[test]
fn loading_holds_no_second_embedding_and_no_string_for_each_token() {
    let mut tiny = Tiny::new("llama", WIDTH);
    tiny.set(json!({ "vocab_size": TOKENS }));
    tiny.random("model.embed_tokens.weight", &[TOKENS, WIDTH], 0.0, 0.3);
    let model = &mut tiny.tokenizer["model"];
    for (id, number) in (VOCAB..TOKENS).zip(10..) {
        model["vocab"][number.to_string()] = id.into();
        model["merges"].as_array_mut().unwrap().push(format!("{} {}", number / 10, number % 10).into());
    }
    let folder = tiny.save(1);
    let (checkpoint, file) = (Checkpoint::open(&folder).unwrap(), folder.path().join("model.gguf"));
    quantize(&checkpoint, QuantizeOptions::new("q8_0".parse().unwrap()), &file, &()).unwrap();

    for path in [folder.path(), &file] {
        let held = ALLOCATIONS.rise(|| Checkpoint::open(path).unwrap().tokenizer().unwrap());
        assert!((1..TOKENS / 2).contains(&held), "the tokenizer of {path:?} held {held} allocations");
    }

    // This recipe turns the embedding into f16.
    let options = LoadOptions::default().recipe("int4".parse().unwrap());
    let stream = Device::cpu().stream().unwrap().with_threads(2.try_into().unwrap()).unwrap();
    let (held, embedding) =
        (BYTES.rise(|| Model::load(&stream, &checkpoint, options, &()).unwrap()), 2 * TOKENS * WIDTH);
    assert!((1..embedding / 4).contains(&held), "loading an embedding of {embedding} bytes held {held} more");
}
