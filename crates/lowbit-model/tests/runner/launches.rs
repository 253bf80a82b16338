//! How many kernels a layer's decode step takes, as the log names them.

use std::cell::RefCell;
use std::io::{self, Write};

use lowbit::{Device, Format};
use lowbit_model::{Checkpoint, LoadOptions, Model};

use crate::checkpoint::{convert, with_one_format_changed};
use crate::tiny::Tiny;

thread_local!(static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

/// Keeps each test's lines apart.
struct ThisThread;

impl Write for ThisThread {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The kernels of the first step's graph, which repeats those of its direct run.
fn step(arch: &str, checkpoint: &Checkpoint, options: LoadOptions) -> Vec<String> {
    let stream = Device::simulator(arch).unwrap().stream().unwrap();
    let model = Model::load(&stream, checkpoint, options, &()).unwrap();
    let mut session = model.session(&stream).unwrap();
    LOG.take();
    session.append(&[1]).unwrap();
    let log = String::from_utf8(LOG.take()).unwrap();
    let mut names = Vec::from_iter(log.lines().filter_map(|line| Some(line.split_once("launching ")?.1.to_owned())));
    names.split_off(names.len() / 2)
}

#[test]
fn a_dense_layer_decodes_in_nine_launches_and_a_rotated_one_in_eleven() {
    tracing_subscriber::fmt().with_writer(|| ThisThread).with_max_level(tracing::Level::TRACE).init();
    let dir = Tiny::new("qwen3", 256).save(1);
    // The values of q3_k_m are finer than its queries and keys.
    let mixed = with_one_format_changed(&convert(dir.path(), "q3_k_m").0, "blk.1.ffn_up.weight", Format::Q5K);
    let (stored, rotated) = (LoadOptions::default(), LoadOptions::default().recipe("paro4".parse().unwrap()));
    // An RTX 3090 takes int8, whose rounding adds no launch.
    for (arch, path, options, most, kernel) in [
        ("sm_80", &*mixed, stored, 9, "PairedPortable"),
        ("sm_80", dir.path(), rotated, 11, "Prologue"),
        ("sm_86", &*mixed, stored, 9, "Prologue"),
    ] {
        let mut checkpoint = Checkpoint::open(path).unwrap();
        let two_layers = step(arch, &checkpoint, options);
        checkpoint.keep_layers(1).unwrap();
        let layer = two_layers.len() - step(arch, &checkpoint, options).len();
        assert!((1..=most).contains(&layer), "a layer takes {layer}: {two_layers:?}");
        for kernel in ["MergedPortable", "Merge", kernel] {
            assert!(two_layers.iter().any(|name| name == kernel), "there is no {kernel}: {two_layers:?}");
        }
        let gemms = two_layers.iter().filter(|name| name.ends_with("Portable")).count();
        assert_eq!(gemms, 2 * 4 + 1, "{two_layers:?}");
    }
}
