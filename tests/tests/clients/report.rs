//! The report in Chromium, for a microVM and for a container.

use std::process::Command;

use hotcell_e2e::{Directory, Instance, Run};

use crate::{daemon, on_containers};

/// What a harmless task does that looks odd.
const HARMLESS: &str = "ps aux > /dev/null; mkdir -p env/bin .pytest_cache/v; ln -s /usr/bin/python3 env/bin/python3
    echo '*' > .pytest_cache/.gitignore; : > .pytest_cache/v/a; git init -q /tmp/a; /bin/sleep 0.1; /bin/sleep 2";
/// Each part could push another off the page. Perl starts programs faster than a shell.
const CROWDED: &str = r#"
    perl -e 'system "/bin/true" for 1..$ENV{PROGRAMS}'; echo true >> ~/.bashrc
    seq 250000 > a-large-file; echo 'x=a://b:;touch${IFS}ran;y=@' >> small; rm doomed
    echo new > 'résumé 日本.txt'; printf '\0\1' >> binary; /bin/true pip install sk-learn-contrib-lightning-extras
    seq -f 'line %g of a long output of tests' 4000; printf '\033[31mFAILED\033[0m\n'
    perl -e 'print STDERR "start", "x" x 109_000, "end"'
"#;

fn judge(instance: &Instance, profile: &str, options: &[&str]) {
    let repository = Directory::with(&[("small", "one\n"), ("doomed", "gone\n"), ("binary", "\0")]);
    let pages = Directory::empty();
    for (name, script) in [("harmless", HARMLESS), ("crowded", CROWDED)] {
        let run = instance.sh(&repository, options, script).ok();
        assert!(!run.err().contains("warning") && !run.err().contains("denied"), "{}", run.err());
        instance.hotcell(&["report", &run.task(), "-o", &pages.at(&format!("{name}.html"))]).ok();
    }
    Command::new("python3")
        .args(["-c", include_str!("report.py"), &pages.at(""), profile])
        .run()
        .ok();
}

#[test]
fn the_report_of_a_container_hides_nothing() {
    let (instance, _) = on_containers("report", &["container"]);
    judge(
        &instance,
        "container",
        &["--profile=container", "--trust=internal", "--env=PROGRAMS=1100"],
    );
}

#[test]
fn the_report_of_a_microvm_hides_nothing() {
    // Emulated, a program takes a twentieth of a second to start.
    judge(daemon(), "microvm", &["--env=PROGRAMS=20"]);
}
