//! Embeds every file of device code under `src`, so that a kernel can `#include` any of them at run time.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let mut names = Vec::new();
    find_device_files("", &mut names)?;
    names.sort();

    let mut table = String::from("&[\n");
    for name in names {
        let path = format!("concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/src/\", {name:?})");
        table += &format!("    Source {{ name: {name:?}, text: include_str!({path}) }},\n");
    }
    table += "]\n";

    println!("cargo::rerun-if-changed=src");
    let out_dir = env::var_os("OUT_DIR").expect("Cargo sets it");
    fs::write(Path::new(&out_dir).join("device_files.rs"), table)
}

/// Names are paths from `src`, with forward slashes. `folder` is empty or ends in one.
fn find_device_files(folder: &str, names: &mut Vec<String>) -> io::Result<()> {
    for entry in fs::read_dir(Path::new("src").join(folder))? {
        let entry = entry?;
        let file_name = entry.file_name().to_string_lossy().into_owned();
        // An editor's lock file is hidden, and may end as the file that it locks does.
        if file_name.starts_with('.') {
            continue;
        }
        let name = format!("{folder}{file_name}");
        if entry.file_type()?.is_dir() {
            find_device_files(&format!("{name}/"), names)?;
        } else if name.ends_with(".cu") || name.ends_with(".cuh") {
            names.push(name);
        }
    }
    Ok(())
}
