//! Buffers, launches, events and faults.

use std::thread;
use std::time::Duration;

use lowbit_gpu::{Buffer, Error, Gpu, In, Out, Pdl, Swizzle, Template, TensorMap, TensorMapSpec, kernel_args, source};

use crate::support::{ADD, REVERSE, Run, Tests, Words, add, download, open, report, tests, upload};

pub const TESTS: Tests<Gpu> = tests![
    handles_to_one_device_are_equal,
    transfers_move_the_bytes_asked_for,
    transfers_stay_in_bounds,
    empty_work_does_nothing,
    work_goes_on_after_memory_runs_out,
    every_field_reaches_the_kernel,
    launches_run_in_order,
    a_grid_may_pass_65535_blocks,
    bad_launches_are_refused,
    other_devices_objects_are_refused,
    a_kernel_may_fill_shared_memory,
    clusters_and_tensor_maps_need_their_abilities,
    a_fault_is_returned_once,
    events_order_streams,
    a_dropped_buffer_outlasts_its_work,
    a_borrowed_buffer_is_not_freed,
    scratch_only_grows,
    threads_share_a_device,
];

kernel_args! {
    pub struct Fields {
        small: u32, wide: u64, real: f32, map: TensorMap, grid: [[i32; 3]; 2], absent: In, y: Out, last: i64,
    }
}

pub static ECHO: Template = Template { name: "Echo", source: source!("fields.cu"), headers: &[], args: Fields::DECL };

fn handles_to_one_device_are_equal(gpu: &Gpu) {
    assert_eq!(open(&gpu.to_string()).as_ref(), Ok(gpu));
    assert_ne!(&Gpu::sim("sm_86").unwrap(), gpu);
    assert!(matches!(Gpu::sim("sm_7"), Err(Error::UnknownArch { .. })));
    assert!(matches!(Gpu::sim("sm_90a"), Err(Error::Unsupported { .. })));
    for absent in [Gpu::cuda(999), Gpu::hip(999)] {
        assert!(matches!(absent, Err(Error::NoDriver(_) | Error::NoDevice { ordinal: 999, .. })));
    }
}

fn transfers_move_the_bytes_asked_for(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let buffer = upload(&stream, b"abcdefgh");
    stream.upload(&buffer, 1, b"XY").unwrap();
    stream.copy(&buffer, 0, &buffer, 5, 3).unwrap();
    stream.fill(&buffer, 3, 1, b'-').unwrap();
    let mut bytes = [0; 7];
    stream.download(&buffer, 1, &mut bytes).unwrap();
    assert_eq!(&bytes, b"XY-eaXY");
    assert_eq!(stream.input(&buffer, 3).address() % 256, 3);
}

fn transfers_stay_in_bounds(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let (small, large) = (stream.alloc(8).unwrap(), stream.alloc(64).unwrap());
    for offset in [5, 9, usize::MAX] {
        let refusal = Err(Error::OutOfBounds { offset, bytes: 4, len: 8 });
        assert_eq!(stream.upload(&small, offset, &[0; 4]), refusal);
        assert_eq!(stream.download(&small, offset, &mut [0; 4]), refusal);
        assert_eq!(stream.fill(&small, offset, 4, 0), refusal);
        assert_eq!(stream.copy(&small, offset, &large, 0, 4), refusal);
        assert_eq!(stream.copy(&large, 0, &small, offset, 4), refusal);
    }
    assert_eq!(stream.copy(&large, 0, &large, 3, 4), Err(Error::OverlappingCopy));
}

fn empty_work_does_nothing(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let empty = upload::<u8>(&stream, &[]);
    let full = upload(&stream, &[7u32]);
    add(&stream, 1, &empty, &full).unwrap();
    stream.copy(&empty, 0, &full, 4, 0).unwrap();
    stream.fill(&full, 0, 0, 1).unwrap();
    stream.replay(&stream.capture(|| Ok::<_, Error>(())).unwrap()).unwrap();
    assert_eq!((download(&stream, &empty), download(&stream, &full)), (vec![], vec![7]));
}

fn work_goes_on_after_memory_runs_out(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let (_, all) = gpu.memory().unwrap();
    for bytes in [2 * all, usize::MAX] {
        for error in [stream.alloc(bytes).unwrap_err(), stream.scratch(bytes).unwrap_err()] {
            assert!(matches!(error, Error::OutOfMemory { requested, total, .. } if (requested, total) == (bytes, all)));
        }
    }
    let x = upload(&stream, &[1u32]);
    add(&stream, 1, &x, &x).unwrap();
    assert_eq!(download(&stream, &x), [2]);
}

fn fields(y: Out) -> Fields {
    let grid = [[1, 2, 3], [4, 5, -6]];
    Fields { small: 9, wide: 7 << 32, real: 1.5, map: TensorMap::NULL, grid, absent: In::NULL, y, last: -2 }
}

fn every_field_reaches_the_kernel(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let y = stream.alloc(28).unwrap();
    // SAFETY: the kernel writes seven words.
    unsafe { stream.launch_with(&gpu.kernel(&ECHO, &[]).unwrap(), 1, &fields(stream.output(&y, 0)), Pdl::Off) }
        .unwrap();
    assert_eq!(download(&stream, &y), [9, 7, 1.5f32.to_bits(), -6i32 as u32, -2i32 as u32, 0, 1]);
}

fn launches_run_in_order(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let x = upload(&stream, &[0u32; 1000]);
    (0..200).for_each(|_| add(&stream, 1, &x, &x).unwrap());
    assert_eq!(download(&stream, &x), [200; 1000]);
}

fn a_grid_may_pass_65535_blocks(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let x = stream.alloc(65_537 * 64 * 4).unwrap();
    stream.fill(&x, 0, x.len(), 0).unwrap();
    add(&stream, 1, &x, &x).unwrap();
    assert!(download(&stream, &x).iter().all(|&word| word == 1));
}

fn bad_launches_are_refused(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let kernel = gpu.kernel(&ADD, &[1.into()]).unwrap();
    let x = stream.alloc(4).unwrap();
    let args = |offset| Words { x: stream.input(&x, offset), y: Out::NULL, len: 0 };
    // SAFETY: with a length of zero the kernel touches nothing.
    unsafe {
        assert!(matches!(stream.launch(&kernel, 1 << 31, &args(0)), Err(Error::Grid { .. })));
        assert!(matches!(stream.launch(&kernel, 1, &args(5)), Err(Error::OutOfBounds { offset: 5, .. })));
        let error = stream.launch(&kernel, 1, &fields(Out::NULL)).unwrap_err();
        assert_eq!(error.to_string(), "AddConstant takes Words, and was given Fields");
        if gpu.driver() == lowbit_gpu::Driver::Hip {
            assert!(stream.launch(&kernel, 1 << 26, &args(0)).unwrap_err().to_string().contains("2^32 threads"));
        }
        assert_eq!(stream.launch(&kernel, 1, &args(4)), Ok(()));
    }
}

fn other_devices_objects_are_refused(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let other = Gpu::sim("sm_86").unwrap().stream().unwrap();
    let foreign = other.alloc(4).unwrap();
    let idle = Words { x: In::NULL, y: Out::NULL, len: 0 };
    for result in [
        stream.fill(&foreign, 0, 4, 0),
        add(&stream, 1, &foreign, &foreign),
        stream.wait(&other.record().unwrap()),
        stream.replay(&other.capture(|| Ok::<_, Error>(())).unwrap()),
        stream.record().unwrap().elapsed_since(&other.record().unwrap()).map(drop),
        // SAFETY: with a length of zero the kernel touches nothing.
        unsafe { other.launch(&gpu.kernel(&ADD, &[1.into()]).unwrap(), 1, &idle) },
    ] {
        assert!(matches!(result, Err(Error::WrongDevice { .. })), "{result:?}");
    }
}

fn reverse(gpu: &Gpu, shared_bytes: usize, cluster: u32) -> Result<(), Error> {
    let run = Run { template: &REVERSE, params: &[shared_bytes.into(), cluster.into()], blocks: 2, outputs: 256 };
    // SAFETY: each block reads and writes 128 words.
    let words = unsafe { run.on(gpu, &Vec::from_iter(0..256)) }?;
    assert_eq!(words, Vec::from_iter((0..128).rev().chain((128..256).rev())));
    Ok(())
}

fn a_kernel_may_fill_shared_memory(gpu: &Gpu) {
    let limit = gpu.arch().shared_per_block;
    assert_eq!(reverse(gpu, limit, 1), Ok(()));
    assert!(matches!(reverse(gpu, limit + 4, 1), Err(Error::SharedMemory { needed, .. }) if needed == limit + 4));
}

fn clusters_and_tensor_maps_need_their_abilities(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let matrix = stream.alloc(4096).unwrap();
    let address = stream.input(&matrix, 0).address();
    let swizzle = Swizzle::Bytes128;
    let spec =
        TensorMapSpec { address, element_bytes: 2, dims: &[128, 16], stride_bytes: &[256], tile: [64, 8], swizzle };
    let arch = gpu.arch();
    for (result, is_able) in [(reverse(gpu, 512, 2), arch.clusters), (gpu.tensor_map(&spec).map(drop), arch.tma)] {
        match result {
            Err(Error::Unsupported { .. }) => assert!(!is_able),
            result => assert_eq!((result, is_able), (Ok(()), true)),
        }
    }
}

fn a_fault_is_returned_once(gpu: &Gpu) {
    let (stream, bystander) = (gpu.stream().unwrap(), gpu.stream().unwrap());
    report(&stream, 5).unwrap();
    stream.record().unwrap().synchronize().unwrap();
    assert_eq!(bystander.synchronize(), Ok(()));
    assert_eq!((stream.synchronize(), stream.synchronize()), (Err(Error::Fault(5)), Ok(())));
    report(&stream, 6).unwrap();
    assert_eq!(stream.download(&stream.alloc(1).unwrap(), 0, &mut [0]), Err(Error::Fault(6)));
    report(&stream, 7).unwrap();
    drop(stream);
    assert_eq!(gpu.stream().unwrap().synchronize(), Ok(()));
}

fn events_order_streams(gpu: &Gpu) {
    let (producer, consumer) = (gpu.stream().unwrap(), gpu.stream().unwrap());
    let x = upload(&producer, &[0u32; 4096]);
    let start = producer.record().unwrap();
    (0..100).for_each(|_| add(&producer, 1, &x, &x).unwrap());
    let end = producer.record().unwrap();
    consumer.wait(&end).unwrap();
    assert_eq!(download(&consumer, &x), [100; 4096]);
    assert!(end.elapsed_since(&start).unwrap() > Duration::ZERO);
    assert_eq!(start.elapsed_since(&end), Ok(Duration::ZERO));
}

fn a_dropped_buffer_outlasts_its_work(gpu: &Gpu) {
    let (reader, writer) = (gpu.stream().unwrap(), gpu.stream().unwrap());
    let x = upload(&writer, &[1u32; 4096]);
    let y = reader.alloc(4 * 4096).unwrap();
    writer.synchronize().unwrap();
    (0..100).for_each(|_| add(&reader, 1, &x, &y).unwrap());
    drop(x);
    let _successors = [(); 4].map(|()| upload(&writer, &[9u32; 4096]));
    assert_eq!(download(&reader, &y), [2; 4096]);
}

fn a_borrowed_buffer_is_not_freed(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let owner = upload(&stream, &[1u32, 2, 3]);
    // SAFETY: the owner outlives the borrower and its work.
    let middle = unsafe { Buffer::borrowed(gpu, stream.output(&owner, 4).address(), 4) };
    add(&stream, 1, &middle, &middle).unwrap();
    drop(middle);
    add(&stream, 1, &owner, &owner).unwrap();
    assert_eq!(download(&stream, &owner), [2, 4, 4]);
}

fn scratch_only_grows(gpu: &Gpu) {
    let stream = gpu.stream().unwrap();
    let address = |bytes| stream.input(&stream.scratch(bytes).unwrap(), 0);
    assert_eq!(address(1000), address(10));
    assert!(stream.scratch(1 << 20).unwrap().len() >= 1 << 20);
    assert!(stream.scratch(0).unwrap().len() >= 1 << 20);
}

fn threads_share_a_device(gpu: &Gpu) {
    thread::scope(|scope| {
        for amount in [1, 2, 3, 3] {
            let stream = gpu.stream().unwrap();
            scope.spawn(move || {
                for len in 1..50 {
                    let x = upload(&stream, &vec![amount; len * 37]);
                    add(&stream, amount, &x, &x).unwrap();
                    assert_eq!(download(&stream, &x), vec![2 * amount; len * 37]);
                }
            });
        }
    });
}
