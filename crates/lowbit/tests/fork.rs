//! Python's data loaders fork, and the child has none of its parent's threads. This is one test in a program of its own,
//! so that no other holds a lock at that moment.

#![cfg(target_os = "linux")]

use lowbit::{Device, Format, Linear, Result, Stream, View, ViewMut, Weight};

const SIZE: usize = 512;

fn matmul(stream: &Stream, weight: &Weight, x: &[f32]) -> Result<Vec<f32>> {
    let x = View::from_slice(x, [8, SIZE])?;
    let mut y = vec![0.0; 8 * SIZE];
    Linear::new(weight).run(stream, x, ViewMut::from_slice(&mut y, [8, SIZE])?)?;
    Ok(y)
}

#[test]
fn old_and_new_streams_work_in_a_child() -> Result<()> {
    let old = Device::cpu().stream()?;
    let values = Vec::from_iter((0..SIZE * SIZE).map(|i| (i as f32).sin()));
    let weight = Weight::quantize(&old, &values, [SIZE, SIZE], Format::Q8_0)?;
    let x = &values[..8 * SIZE];
    let want = matmul(&old, &weight, x)?;
    let agrees = |stream: &Stream| matmul(stream, &weight, x).is_ok_and(|y| y == want);
    let mut status = -1;
    // SAFETY: the child takes no lock that the parent's idle threads hold, and leaves without returning.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(i32::from(!(agrees(&old) && Device::cpu().stream().is_ok_and(|new| agrees(&new)))));
        }
        assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child);
    }
    assert_eq!(status, 0);
    Ok(())
}
