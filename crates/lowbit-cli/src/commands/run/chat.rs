use std::io::{self, ErrorKind, Write};
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow};
use lowbit_model::{Message, Role};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use signal_hook::consts::SIGINT;

use super::dialogue::Dialogue;
use super::speaker::Speaker;

/// The status of a process that Ctrl-C has ended.
const INTERRUPTED: i32 = 128 + SIGINT;

/// Takes turns with the person at the terminal.
pub fn run(mut dialogue: Dialogue, mut speaker: Speaker) -> Result<()> {
    // A second Ctrl-C ends the program, for when the first is not heard during a long prompt.
    signal_hook::flag::register_conditional_shutdown(SIGINT, INTERRUPTED, speaker.interrupted.clone())?;
    signal_hook::flag::register(SIGINT, speaker.interrupted.clone())?;
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
    let mut editor = DefaultEditor::with_config(config)?;
    writeln!(io::stderr(), "Type a message. Ctrl-C stops a reply, and Ctrl-D ends the chat.\n")?;
    loop {
        let before = dialogue.clone();
        let prompt = match editor.readline("> ") {
            Ok(line) if line.trim().is_empty() => continue,
            Ok(line) => dialogue.take_turn(&line),
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => Err(anyhow!("it is not UTF-8")),
            Err(error) => return Err(error).context("the terminal"),
        };
        speaker.interrupted.store(false, Ordering::Relaxed);
        match prompt {
            Ok(prompt) => dialogue.messages.push(Message::new(Role::Assistant, speaker.reply(&prompt)?)),
            Err(error) => {
                dialogue = before;
                writeln!(io::stderr(), "(that message is dropped: {error:#})")?;
            }
        }
        writeln!(io::stderr())?;
    }
}
