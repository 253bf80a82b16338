//! The `lowbit` command.

fn main() -> std::process::ExitCode {
    lowbit_cli::main(std::env::args_os()).into()
}
