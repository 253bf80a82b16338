//! Work on another library's stream. Only a vendor's driver has those.

use lowbit_gpu::{Error, Gpu, Result};

use crate::graphs::reuse_memory;
use crate::support::{Tests, add, download, report, tests, upload};

pub const TESTS: Tests<Gpu> =
    tests![a_borrowed_stream_keeps_its_order, the_default_stream_can_be_borrowed, an_owners_graph_keeps_its_scratch];

fn a_borrowed_stream_keeps_its_order(gpu: &Gpu) {
    let owner = gpu.stream().unwrap();
    // SAFETY: the owner outlives it.
    let guest = unsafe { gpu.borrow_stream(owner.handle().unwrap()) }.unwrap();
    let x = upload(&owner, &[0u32; 3]);
    add(&guest, 1, &x, &x).unwrap();
    owner.fill(&x, 0, 4, 0).unwrap();
    add(&guest, 1, &x, &x).unwrap();
    report(&guest, 5).unwrap();
    assert_eq!(download(&owner, &x), [1, 2, 2]);
    assert_eq!([guest.poll(), guest.poll()], [Err(Error::Fault(5)), Ok(())]);
    drop(guest);
    add(&owner, 1, &x, &x).unwrap();
    assert_eq!(download(&owner, &x), [2, 3, 3]);
}

fn the_default_stream_can_be_borrowed(gpu: &Gpu) {
    // SAFETY: the default stream is never destroyed.
    let stream = unsafe { gpu.borrow_stream(0) }.unwrap();
    let x = upload(&stream, &[1u32]);
    add(&stream, 1, &x, &x).unwrap();
    assert_eq!(download(&stream, &x), [2]);
}

fn an_owners_graph_keeps_its_scratch(gpu: &Gpu) {
    let owner = gpu.stream().unwrap();
    // SAFETY: the owner outlives it.
    let guest = unsafe { gpu.borrow_stream(owner.handle().unwrap()) }.unwrap();
    let x = upload(&guest, &[1u32; 100]);
    let y = upload(&guest, &[0u32; 100]);
    let dropped = upload(&guest, &[0u32]);
    let graph = owner.capture(|| -> Result<()> {
        drop(dropped);
        assert_eq!(guest.synchronize(), Err(Error::DuringCapture("synchronize")));
        let scratch = guest.scratch(400)?;
        add(&guest, 1, &x, &scratch)?;
        add(&guest, 1, &scratch, &y)
    });
    guest.scratch(4000).unwrap();
    let successors = reuse_memory(&guest, 100);
    owner.replay(&graph.unwrap()).unwrap();
    assert_eq!(download(&owner, &y), [3; 100]);
    successors.iter().for_each(|buffer| assert_eq!(download(&owner, buffer), [999; 100]));
}
