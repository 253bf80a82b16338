//! What loading holds beside the packed weights, which have mappings of their own and so are not counted. It is one
//! test in a program of its own, because it counts the allocations of every thread.

#[expect(dead_code, reason = "the runner's tests use the rest")]
#[path = "runner/tiny.rs"]
mod tiny;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lowbit::Device;
use lowbit_model::{Checkpoint, Chunks, LoadOptions, Model};
use serde_json::json;
use tiny::Tiny;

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

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.add(layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.now.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

const TOKENS: usize = 20_000;
const WIDTH: usize = 128;

#[test]
fn loading_holds_no_second_embedding_and_tokenizing_no_multiple_of_the_text() {
    let mut tiny = Tiny::new("llama", WIDTH);
    tiny.set(json!({ "vocab_size": TOKENS }));
    tiny.random("model.embed_tokens.weight", &[TOKENS, WIDTH], 0.0, 0.3);
    let folder = tiny.save(1);
    let checkpoint = Checkpoint::open(&folder).unwrap();

    // At once, the long text would take over 200 MB. Its tokens take 4 bytes each, in a list that grows.
    let tokenizer = checkpoint.tokenizer().unwrap();
    let text = "Call me 1234 at the end.\n".repeat(40_000);
    let held = BYTES.rise(|| tokenizer.encode(&text).unwrap());
    assert!((1..32 << 20).contains(&held), "tokenizing {} bytes held {held}", text.len());
    let endless = std::iter::repeat_with(|| Ok("Call me 1234.".to_owned()));
    let held = BYTES.rise(|| Chunks::read(&tokenizer, endless, 512, Some(1)).unwrap());
    assert!((1..16 << 20).contains(&held), "one chunk of an endless text held {held}");

    // This recipe turns the embedding into f16.
    let options = LoadOptions::default().recipe("int4".parse().unwrap());
    let stream = Device::cpu().stream().unwrap().with_threads(2.try_into().unwrap()).unwrap();
    let (held, embedding) =
        (BYTES.rise(|| Model::load(&stream, &checkpoint, options, &()).unwrap()), 2 * TOKENS * WIDTH);
    assert!((1..embedding / 4).contains(&held), "loading an embedding of {embedding} bytes held {held} more");
}
