//! Capture and replay.

use std::panic::{self, AssertUnwindSafe};

use lowbit_gpu::{Buffer, Error, Gpu, Result, Stream};

use crate::support::{Tests, add, download, report, tests, upload};

pub const TESTS: Tests<Gpu> = tests![
    only_a_replay_runs_the_work,
    a_graph_keeps_its_buffers,
    a_graph_keeps_its_scratch,
    a_fault_reaches_the_replaying_stream,
    a_capture_refuses_what_a_graph_cannot_hold,
    a_failed_capture_leaves_the_stream_usable,
];

/// Takes the memory that buffers of this size have given back, and overwrites it.
pub fn reuse_memory(stream: &Stream, words: usize) -> [Buffer; 8] {
    stream.synchronize().unwrap();
    [(); 8].map(|()| upload(stream, &vec![999u32; words]))
}

fn only_a_replay_runs_the_work(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let (x, y) = (upload(&stream, &[0u32; 2]), upload(&stream, &[0u32; 3]));
    let graph = stream.capture(|| {
        // No other test adds 77, so this kernel is loaded during the capture.
        add(&stream, 77, &x, &x)?;
        add(&stream, 1, &x, &x)?;
        stream.fill(&y, 0, 4, 1)?;
        stream.copy(&x, 0, &y, 4, 8)
    });
    assert_eq!(download(&stream, &y), [0; 3]);
    (0..10).for_each(|_| stream.replay(graph.as_ref().unwrap()).unwrap());
    drop(graph);
    assert_eq!(download(&stream, &y), [0x01010101, 780, 780]);
}

fn a_graph_keeps_its_buffers(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let x = upload(&stream, &[1u32; 100]);
    let y = stream.alloc(400).unwrap();
    let unused = upload(&stream, &[0u32]);
    let graph = stream.capture(|| {
        drop(unused);
        let temporary = stream.alloc(400)?;
        add(&stream, 1, &x, &temporary)?;
        add(&stream, 1, &temporary, &y)
    });
    drop(x);
    let successors = reuse_memory(&stream, 100);
    stream.replay(&graph.unwrap()).unwrap();
    assert_eq!(download(&stream, &y), [3; 100]);
    assert!(successors.iter().all(|buffer| download(&stream, buffer) == [999; 100]));
}

fn a_graph_keeps_its_scratch(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let x = upload(&stream, &[1u32; 64]);
    let y = stream.alloc(256).unwrap();
    let through_scratch = |bytes| {
        let scratch = stream.scratch(bytes)?;
        add(&stream, 1, &x, &scratch)?;
        add(&stream, 1, &scratch, &y)
    };
    let graph = stream.capture(|| through_scratch(256).and_then(|()| through_scratch(40 << 20))).unwrap();
    through_scratch(50 << 20).unwrap();
    gpu.trim().unwrap();
    let successors = reuse_memory(&stream, 64);
    stream.fill(&y, 0, 256, 0).unwrap();
    stream.replay(&graph).unwrap();
    assert_eq!(download(&stream, &y), [3; 64]);
    assert!(successors.iter().all(|buffer| download(&stream, buffer) == [999; 64]));
}

fn a_fault_reaches_the_replaying_stream(gpu: &Gpu) {
    let (origin, other) = (gpu.stream().unwrap(), gpu.stream().unwrap());
    let graph = origin.capture(|| report(&origin, 3)).unwrap();
    other.replay(&graph).unwrap();
    other.record().unwrap().synchronize().unwrap();
    assert_eq!(origin.synchronize(), Ok(()));
    drop((graph, origin));
    assert_eq!((other.synchronize(), other.synchronize()), (Err(Error::Fault(3)), Ok(())));
}

fn a_capture_refuses_what_a_graph_cannot_hold(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let x = upload(&stream, &[0u32]);
    let event = stream.record().unwrap();
    let earlier = stream.capture(|| add(&stream, 1, &x, &x)).unwrap();
    let graph = stream.capture(|| {
        for result in [
            stream.upload(&x, 0, &[0]),
            stream.download(&x, 0, &mut [0]),
            stream.synchronize(),
            stream.record().map(drop),
            stream.wait(&event),
            stream.replay(&earlier),
            stream.capture(|| Ok(())).map(drop),
        ] {
            assert!(matches!(result, Err(Error::DuringCapture(_))), "{result:?}");
        }
        add(&stream, 2, &x, &x)
    });
    stream.replay(&graph.unwrap()).unwrap();
    assert_eq!(download(&stream, &x), [2]);
}

fn a_failed_capture_leaves_the_stream_usable(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let x = upload(&stream, &[0u32]);
    let cut_short = |end: &dyn Fn() -> Result<()>| stream.capture(|| add(&stream, 2, &x, &x).and_then(|()| end()));
    assert!(cut_short(&|| stream.synchronize()).is_err());
    assert!(panic::catch_unwind(AssertUnwindSafe(|| cut_short(&|| panic::resume_unwind(Box::new(()))))).is_err());
    add(&stream, 1, &x, &x).unwrap();
    assert_eq!(download(&stream, &x), [1]);
}
