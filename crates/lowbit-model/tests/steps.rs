//! Steps on the CPU. It is one test in a program of its own, because it counts the allocations of every thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lowbit::{DType, Device};
use lowbit_model::{Checkpoint, LoadOptions, Model, Sampler};

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

const SIZES: &str = r#""num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 6, "num_key_value_heads": 3,
    "head_dim": 128, "vocab_size": 1000, "max_position_embeddings": 256, "rope_theta": 1e4"#;
const MODELS: [(&str, DType); 2] = [
    (r#""model_type": "llama", "intermediate_size": 512"#, DType::F32),
    (
        r#""model_type": "qwen3_moe", "moe_intermediate_size": 256, "num_experts": 8, "num_experts_per_tok": 3"#,
        DType::Q8_0,
    ),
];

#[test]
fn steps_allocate_nothing_and_do_not_depend_on_the_threads() {
    for (settings, kv_type) in MODELS {
        let checkpoint = Checkpoint::random(&format!("{{{settings}, {SIZES}}}"), "q4_k_m".parse().unwrap()).unwrap();
        let [alone, others @ ..] = [1, 2, 1000].map(|threads| {
            let stream = Device::cpu().stream().unwrap().with_threads(threads.try_into().unwrap()).unwrap();
            let model = Model::load(&stream, &checkpoint, LoadOptions::default().kv_type(kv_type), &()).unwrap();
            let (mut session, mut sampler) = (model.session(&stream).unwrap(), Sampler::greedy());
            session.prompt(&Vec::from_iter(0..100)).unwrap();

            let before = ALLOCATIONS.load(Relaxed);
            assert_eq!(session.generate(&mut sampler).take(60).map(Result::unwrap).count(), 60);
            assert!(before > 0 && ALLOCATIONS.load(Relaxed) == before, "{settings} allocates on {threads} threads");
            Vec::from_iter(session.logits().unwrap().into_iter().map(f32::to_bits))
        });
        assert!(others.iter().all(|logits| *logits == alone), "{settings}");
    }
}
