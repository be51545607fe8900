//! A test's second process: the same test, run again with arguments.

use std::process::Stdio;

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

const ARGUMENTS: &str = "STEADY_CHILD_ARGUMENTS";
const HALTED: &str = "halted";

/// The arguments of this process, if it is a child.
pub fn arguments<const N: usize>() -> Option<[String; N]> {
    let arguments: Vec<String> = serde_json::from_str(&std::env::var(ARGUMENTS).ok()?).unwrap();
    Some(arguments.try_into().unwrap())
}

pub fn spawn(test: &str, arguments: &[&str]) -> Child {
    Command::new(std::env::current_exe().unwrap())
        .args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"])
        .env(ARGUMENTS, serde_json::to_string(arguments).unwrap())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

/// Stops a child where it is, for its parent to kill.
pub fn halt() -> ! {
    println!("{HALTED}");
    loop {
        std::thread::park();
    }
}

/// Sends SIGKILL once the child halts. Returns false if it runs to a clean end instead.
pub async fn kill_when_halted(mut child: Child) -> bool {
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    while let Some(line) = lines.next_line().await.unwrap() {
        if line == HALTED {
            child.kill().await.unwrap();
            return true;
        }
    }
    assert!(child.wait().await.unwrap().success());
    false
}
