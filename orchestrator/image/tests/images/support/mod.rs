pub mod judge;
pub mod layer;
pub mod layout;
pub mod servers;

use std::fmt::{Debug, Display};
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::{env, fs, thread};

/// Runs a program that must succeed, and gives its output.
pub fn run(command: &mut Command) -> String {
    command.env("PATH", env::var("PATH").unwrap() + ":/usr/sbin:/sbin");
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {text}{errors}");
    text
}

/// Runs the current test again, in a process that `command` starts.
pub fn run_again(command: &mut Command) {
    let name = thread::current().name().unwrap().to_owned();
    let output = run(command.arg(env::current_exe().unwrap()).args(["--exact", &name]));
    assert!(output.contains(" 1 passed"), "{output}");
}

/// Only as root does `umoci` make owners, devices and capabilities.
pub fn as_root(test: impl FnOnce()) {
    if fs::metadata("/proc/self").unwrap().uid() == 0 {
        test();
    } else {
        run_again(&mut Command::new("sudo"));
    }
}

/// Gives the message of an error, which must hold `words` and no control character.
#[track_caller]
pub fn refused(result: Result<impl Debug, impl Display>, words: &str) -> String {
    let message = result.map_err(|error| error.to_string()).expect_err(words);
    assert!(message.contains(words), "wanted {words:?}: {message}");
    assert!(!message.contains(char::is_control), "{message:?}");
    message
}
