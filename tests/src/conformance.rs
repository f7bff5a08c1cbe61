//! Checks that all profiles behave alike. The reference is the host's own shell, run on a copy of
//! the repository.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::{Answer, Directory, Instance, Run, changes, noise, text};

const FILES: [(&str, &str); 6] = [
    (".gitignore", "*.log\n"),
    ("edit", "one\n"),
    ("gone", "x"),
    ("directory/inner/a", "a"),
    ("directory/b", "b"),
    ("other/c", "c"),
];

/// Scripts that do the same on any Linux.
const PORTABLE: [&str; 3] = [
    r#"echo two >> edit; rm gone; mv directory moved; rm -r other; mkdir other; echo new > other/d; chmod +x moved/b
    ln -s /etc/passwd link; ln edit hard; printf x > "$(printf 'odd\377\nname')"; head -c 300000 noise > part
    echo ignored > build.log; cat moved/inner/a > /dev/stdout; echo problem >&2; exit 3"#,
    "rm -r directory; ln -s /etc directory; rm edit; mkdir edit; echo f > edit/f; touch gone; tail -c 99 noise | od -An -tx1",
    "cat noise | cksum; seq 20000",
];

/// A script that shows the guest's environment. It must be the same in every profile, but the
/// host's shell cannot be its reference.
const GUEST: &str = r#"echo $(id -u) $(id -g) $PWD $HOME $(hostname) $(umask) $(stat -c %U:%a . edit /tmp); cat; echo $GREETING
    touch /etc/x 2> /dev/null || echo etc is closed; echo t > /tmp/t && echo kept > /artifacts/a
    wc -c < /run/secrets/KEY; cat /run/secrets/KEY; cp /run/secrets/KEY leak; echo fine > fine; setsid sleep 1000 & kill -TERM $$"#;

/// Waives all risk signals for the tenant `default`, so that trusted code may use any profile.
pub fn waive_signals(daemon: &Instance) {
    // The CLI would also write back the ceiling, which another test may be changing.
    let waived = json!({ "waived": ["secrets", "native_code", "root"] });
    Answer::to(daemon.api().request("PUT", "tenants/default").json(&waived)).unwrap().ok();
}

pub fn check(daemon: &Instance, profiles: &[&str]) {
    let repository = Directory::committed(&FILES);
    repository.write("noise", noise(1, 1 << 20));
    let key = Directory::with(&[("key", "the-value-of-the-key"), ("input", "from stdin\n")]);
    let on_all = |options: &[&str], script: &str| {
        let results: Vec<_> = profiles
            .iter()
            .map(|profile| {
                let options =
                    [&["--json", "--trust", "internal", "--profile", profile], options].concat();
                let input = Stdio::from(std::fs::File::open(key.at("input")).unwrap());
                let result = daemon.script(&repository, &options, script).stdin(input).run().json();
                assert_eq!(
                    (&result["profile"], &result["error"]),
                    (&json!(profile), &Value::Null),
                    "{result}"
                );
                result
            })
            .collect();
        for field in [
            "stdout",
            "stderr",
            "outcome",
            "exit_code",
            "result",
            "changes",
            "ignored",
            "withheld",
            "artifacts",
        ] {
            for result in &results {
                assert_eq!(
                    result[field], results[0][field],
                    "{field} as {}: {script}",
                    result["profile"]
                );
            }
        }
        results.into_iter().next().unwrap()
    };

    for script in PORTABLE {
        let (result, expected, got) = (on_all(&[], script), repository.copy(), Directory::empty());
        let judge = Command::new("sh")
            .args(["-c", &format!("umask 022; ({script}) | cat; rm -rf .git *.log")])
            .current_dir(expected.path())
            .run();
        assert_eq!((text(&result["stdout"]), text(&result["stderr"])), (judge.out(), judge.err()));
        daemon.hotcell(&["checkout", &text(&result["task"]), &got.at("")]).ok();
        assert_eq!(got.snapshot(), expected.snapshot(), "{script}");
    }

    let secret = format!("KEY=@{}", key.at("key"));
    let result = on_all(&["--interactive", "--env", "GREETING=hello", "--secret", &secret], GUEST);
    let view = "1000 1000 /workspace /home/user hotcell 0022 user:755 user:644 root:1777";
    assert_eq!(
        result["stdout"],
        format!("{view}\nfrom stdin\nhello\netc is closed\n20\n{}", "*".repeat(20))
    );
    assert_eq!(
        (changes(&result), &result["withheld"][0]["path"]),
        (vec!["added fine".into()], &json!("leak"))
    );
    assert_eq!((&result["exit_code"], &result["artifacts"][0]["size"]), (&json!(143), &json!(5)));

    let result = on_all(&["--read-only"], "echo x 2> /dev/null >> edit || echo closed");
    assert_eq!((&result["stdout"], changes(&result).len()), (&json!("closed\n"), 0));
}
