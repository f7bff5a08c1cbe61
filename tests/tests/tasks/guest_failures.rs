//! Guests that run out of something, crash, hang or lie.

use hotcell_e2e::{Directory, Running, changes, digest};
use serde_json::{Value, json};

use crate::daemon;

/// Python for root in a guest: `connection()` borrows the agent's socket to the host.
pub const AGENT_CONNECTION: &str = "
import ctypes, os, socket, sys, time
def connection():
    while True:
        for name in os.listdir('/proc/1/fd'):
            try:
                borrowed = socket.socket(fileno=ctypes.CDLL(None).syscall(438, os.pidfd_open(1), int(name), 0))
                if borrowed.family == socket.AF_VSOCK and borrowed.getpeername():
                    return borrowed
            except (OSError, ValueError):
                pass
";
const ROOT: &[&str] = &["--user", "root"];

fn notices(result: &Value) -> String {
    result["notices"].to_string()
}

fn error(result: &Value) -> &str {
    assert_eq!(result["outcome"], "failed");
    result["error"]["message"].as_str().unwrap()
}

#[test]
fn running_out_of_memory_is_named() {
    let script = "echo x > kept; exec dd if=/dev/zero of=/dev/null bs=$(($(awk '/MemTotal/ { print $2 }' /proc/meminfo) - 20000))K count=1";
    let result = daemon().result(&Directory::empty(), &[], script, 137);
    assert_eq!(
        (&result["outcome"], changes(&result)),
        (&json!("out_of_memory"), vec!["added kept".into()])
    );
    assert!(notices(&result).contains("ran out of its"));
}

#[test]
fn a_panic_is_named_and_what_reached_the_drive_is_salvaged() {
    let script = "echo kept > synced; sync; echo last words; sleep 1; echo c > /proc/sysrq-trigger";
    let result = daemon().result(&Directory::empty(), ROOT, script, 125);
    assert!(error(&result).contains("the guest kernel panicked"), "{result}");
    assert!(error(&result).contains("sysrq triggered crash"), "{result}");
    assert_eq!((&result["salvaged"], &result["stdout"]), (&json!(true), &json!("last words\n")));
    assert_eq!(result["changes"][0]["digest"], digest("kept\n"));
}

#[test]
fn a_guest_that_hangs_is_stopped_and_salvaged() {
    // A frozen cgroup stops the agent, and with it the guest's own timer.
    let script = "echo kept > synced; sync; cd /sys/fs/cgroup; mkdir ice; echo 1 > ice/cgroup.procs; echo 1 > ice/cgroup.freeze";
    let result =
        daemon().result(&Directory::empty(), &["--user", "root", "--timeout", "20s"], script, 124);
    assert!(notices(&result).contains("the guest hung"), "{result}");
    assert_eq!(
        (&result["salvaged"], changes(&result)),
        (&json!(true), vec!["added synced".into()])
    );
}

#[test]
fn garbage_from_a_guest_ends_that_task_alone() {
    let (empty, wait) = (Directory::empty(), "echo ready; read line; echo $line");
    let mut bystander = Running::until_ready(
        daemon().script(&empty, &["-i"], wait).stdin(std::process::Stdio::piped()),
    );
    for (bytes, complaint) in
        [(r"\xff\xff\xff\xff", "past the limit"), (r"\x03\0\0\0\x09\x09\x09", "malformed")]
    {
        let script = format!("{AGENT_CONNECTION}\nconnection().send(b'{bytes}'); time.sleep(3000)");
        let result = daemon().result(
            &Directory::with(&[("script.py", &script)]),
            ROOT,
            "python3 script.py",
            125,
        );
        assert!(
            error(&result).contains("broke the protocol") && error(&result).contains(complaint),
            "{result}"
        );
    }
    std::io::Write::write_all(bystander.child.stdin.as_mut().unwrap(), b"well\n").unwrap();
    assert_eq!(bystander.finish().ok().out(), "well\n");
}

#[test]
fn a_clean_vm_confirms_an_honest_diff() {
    let repository = Directory::with(&[("dir/file", "x"), ("other", "y"), (".gitignore", "*.o")]);
    let result =
        daemon().result(&repository, &["--verify-diff"], "mv dir moved; rm other; echo > a.o", 0);
    assert_eq!(result["diff_verified"], true);
    assert_eq!(changes(&result), ["deleted dir/file", "added moved/file", "deleted other"]);
}

#[test]
fn a_clean_vm_finds_what_a_guest_hid_from_its_agent() {
    let script = "echo backdoor > hidden; mount -t tmpfs none /run/hotcell/drive/upper; echo > /run/hotcell/drive/upper/fake";
    let repository = Directory::empty();
    assert_eq!(changes(&daemon().result(&repository, ROOT, script, 0)), ["added fake"]);
    let result = daemon().result(&repository, &["--user", "root", "--verify-diff"], script, 0);
    assert_eq!(
        (&result["diff_verified"], changes(&result)),
        (&json!(false), vec!["added hidden".into()])
    );
}

#[test]
fn a_diff_past_the_limits_is_refused_and_the_output_kept() {
    for (script, complaint) in [
        ("truncate -s 1T huge", "\"huge\" has 1.0 TiB, past the limit of 32.0 GiB"),
        ("truncate -s 6G one two", "at \"two\" the changed files pass the limit of 10.0 GiB"),
        ("perl -e 'mkdir q(d) and chdir q(d) for 1..3000'", "deeper than the limit of 256 levels"),
    ] {
        let result =
            daemon().result(&Directory::empty(), &[], &format!("echo output; {script}"), 125);
        assert!(error(&result).contains(complaint), "{result}");
        assert_eq!(
            (&result["stdout"], &result["command_exit_code"]),
            (&json!("output\n"), &json!(0))
        );
    }
}
