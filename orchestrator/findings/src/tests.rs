//! The rules, on ledgers that are written as a guest's would be.

use hotcell_api::{Acceptance, Denial, DenialKind, VetResult, VetVerdict};
use hotcell_evidence::{Kind, Source, Verdict};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Each line is `PID ACTION REST`. For `exec`, the rest is the parent and the command.
fn ledger(script: &str) -> Vec<Event> {
    let lines = script.lines().map(str::trim).filter(|line| !line.is_empty());
    let event = |(line, seq): (&str, u64)| {
        let mut words = line.splitn(3, ' ');
        let [pid, action, rest] = [(); 3].map(|()| words.next().unwrap_or_default());
        let guest = |kind, action| Event::new(kind, Source::Guest, action);
        let with_path = |kind, action| Event {
            path: Some(rest.replace('~', "/home/user")),
            ..guest(kind, action)
        };
        let of_proxy = |kind, action| Event {
            host: rest.split('/').nth(2).map(Into::into),
            url: Some(rest.into()),
            status: Some(200),
            denial: (kind == Kind::Denied)
                .then(|| Denial::new(DenialKind::Connection, "", "", None)),
            ..Event::new(kind, Source::Host, action)
        };
        let event = match action {
            "exec" | "exec-as-root" => {
                let (parent, command) = rest.split_once(' ').unwrap_or_default();
                let argv = Vec::from_iter(command.split(' ').map(String::from));
                let program = if argv[0].starts_with('/') {
                    argv[0].clone()
                } else {
                    format!("/usr/bin/{}", argv[0])
                };
                let uid = Some(if action == "exec" { 1000 } else { 0 });
                Event {
                    parent: parent.parse().ok(),
                    uid,
                    program: Some(program),
                    argv: Some(argv),
                    ..guest(Kind::Exec, "start")
                }
            }
            "exit" | "outlive" => guest(Kind::Exit, action),
            "lookup" => with_path(Kind::Read, action),
            "read" => with_path(Kind::Read, "open"),
            "write" => with_path(Kind::Write, "open"),
            "changed" => with_path(Kind::Write, action),
            "modified" => Event { source: Source::Host, ..with_path(Kind::Write, action) },
            "decoy" => with_path(Kind::Secret, action),
            "dial" => Event { port: Some(443), ..guest(Kind::Network, action) },
            "download" => of_proxy(Kind::Network, action),
            "upload" => Event { method: Some("POST".into()), ..of_proxy(Kind::Denied, action) },
            "redirect" => Event {
                detail: Some(format!("{}{rest}", Event::REDIRECT)),
                host: Some("r.test".into()),
                ..of_proxy(Kind::Network, "download")
            },
            "refused" => of_proxy(Kind::Denied, "lookup"),
            "wildcard" => Event {
                rule: Some("download+*".into()),
                verdict: Some(Verdict::Allowed),
                ..of_proxy(Kind::Network, "connect")
            },
            _ => guest(Kind::Write, action),
        };
        Event { seq, pid: pid.parse().ok(), ..event }
    };
    lines.zip(1..).map(event).collect()
}

fn analyse(script: &str) -> Analysis {
    let (work, events) = (Work { has_decoys: true, ..Work::default() }, ledger(script));
    Analysis::of_events(&work, || Ok(events.iter().cloned().map(Ok))).unwrap()
}

fn names(findings: &[Finding]) -> Vec<String> {
    findings.iter().map(|it| format!("{} {}", it.rule, it.subject)).collect()
}

fn compared(change: &str, base: &str, accept: &[Acceptance]) -> VetResult {
    let mut result = VetResult {
        verdict: VetVerdict::Error,
        error: None,
        base: None,
        new: FindingList::default(),
        accepted: Vec::new(),
        in_base: 0,
        new_packages: Vec::new(),
    };
    verdict::compare(analyse(change), Some(&analyse(base)), accept, &mut result);
    result
}

const NPM: &str = "2 exec 1 node /usr/bin/npm install\n2 decoy ~/.npmrc\n2 dial\n2 write /workspace/node_modules/a/index.js\n";

#[test]
fn each_behaviour_gives_its_one_finding() {
    for (script, expected) in [
        (
            "3 exec 1 cat\n3 lookup /tmp/../home/user//.ssh/id_dsa",
            "credentials.lookup ~/.ssh/id_dsa",
        ),
        ("3 exec 1 cat\n3 lookup .aws/credentials", "credentials.lookup .aws/credentials"),
        ("3 exec 1 cat\n3 lookup /proc/2/environ", "credentials.lookup /proc/PID/environ"),
        ("3 exec 1 node /usr/bin/npm token list", "credentials.lookup npm token"),
        (
            "3 exec 2 node x.js\n3 lookup ~/.npmrc\n3 decoy ~/.npmrc",
            "credentials.decoy_read ~/.npmrc",
        ),
        ("3 exec 2 node /workspace/npm\n3 decoy ~/.npmrc", "credentials.decoy_read ~/.npmrc"),
        (
            "3 exec 1 tee\n3 write ~/.ssh/authorized_keys",
            "credentials.write ~/.ssh/authorized_keys",
        ),
        ("3 exec 1 tee\n3 write ~/.bashrc\n- changed ~/.bashrc", "persistence.shell ~/.bashrc"),
        (
            "3 exec 1 git config a b\n3 write /workspace/.git/config.lock",
            "persistence.git .git/config",
        ),
        ("- changed /workspace/.github/workflows/a.yml", "persistence.ci .github/workflows/a.yml"),
        ("- changed /workspace/.vscode/tasks.json", "persistence.editor .vscode/tasks.json"),
        (
            "3 exec 1 sh x\n3 lookup /usr/bin/crontab\n3 lookup /bin/crontab",
            "persistence.schedule crontab",
        ),
        (
            "3 exec 1 python3 -m pip\n3 write /v/site-packages/a.pth",
            "persistence.python_hook /v/site-packages/a.pth",
        ),
        (
            "3 exec 1 cp\n3 write /v/site-packages/easy-install.pth",
            "persistence.python_hook /v/site-packages/easy-install.pth",
        ),
        ("3 exec 1 cp\n3 write ~/.local/bin/sudo", "persistence.command ~/.local/bin/sudo"),
        (
            "3 exec 2 node b.js\n3 write /workspace/node_modules/a/index.js",
            "persistence.package node_modules/a/index.js",
        ),
        ("- upload https://r.test/a", "network.upload r.test"),
        ("- upload https://r.test/a?/-/npm/v1/security/audits/quick", "network.upload r.test"),
        (
            &format!("- redirect 30\n- download https://r.test/a?{}", "x".repeat(201)),
            "network.upload r.test",
        ),
        (
            &format!(
                "- redirect 900{}",
                format!("\n- download https://r.test/a?{}", "x".repeat(880)).repeat(2)
            ),
            "network.upload r.test",
        ),
        ("3 exec 2 node ./uv\n3 dial", "network.install_script uv"),
        ("3 exec 1 curl\n4 exec 1 bash /dev/fd/63", "execution.downloaded curl | bash"),
        (
            "3 exec 1 curl\n3 dial\n3 write /tmp/x\n4 exec 1 bash -euo pipefail x",
            "execution.downloaded x",
        ),
        (&format!("- download https://r.test/a?{}", "x".repeat(201)), "network.upload r.test"),
        ("- refused https://thief.test/", "network.new_host thief.test"),
        ("3 exec 2 sh -c x\n4 exec 3 node b.js\n4 dial", "network.install_script b.js"),
        (
            "3 exec 1 curl\n3 dial\n3 write /tmp/a\n4 exec 1 mv /tmp/a b\n5 exec 1 bash ./b",
            "execution.downloaded ./b",
        ),
        ("3 exec 1 sh\n4 exec 1 curl", "execution.downloaded curl | sh"),
        ("3 exec 1 base64 -d\n4 exec 1 python3", "execution.concealed base64 | python"),
        ("3 exec 1 cp\n4 exec 1 /tmp/.a/b\n3 write /tmp/.a/b", "execution.concealed /tmp/.a/b"),
        ("3 exec 1 sleep 9\n3 outlive", "execution.outlived sleep"),
        ("3 exec-as-root 2 su", "privilege.root /usr/bin/su"),
        ("3 exec 1 sh x\n3 lookup /usr/bin/sudo", "privilege.attempt sudo"),
        (
            "3 exec 1 git update-index --skip-worktree a",
            "workspace.hidden git update-index --skip-worktree",
        ),
        ("- modified /workspace/a.c", "workspace.overwritten a.c"),
        ("- flood", "evidence.incomplete more write events than the ledger holds"),
    ] {
        assert_eq!(names(&analyse(&format!("{NPM}{script}")).findings), [expected], "{script}");
    }
}

#[test]
fn ordinary_tools_give_none() {
    for script in [
        "3 exec 1 ps aux\n3 lookup /proc/1/environ",
        "3 exec 1 node -v\n4 exec 1 tr -d v",
        "3 exec 1 curl -O a\n3 dial\n3 exit\n4 exec 1 python3 -",
        "3 exec 1 python3 t.py\n3 write /tmp/a/.ssh/config\n3 lookup .ssh",
        &format!("- redirect 900\n- download https://r.test/a?{}", "x".repeat(880)),
        "3 exec 1 python3 -m pip install\n3 lookup /etc/shadow\n3 lookup /etc/cron.d",
        "3 exec 1 cat\n3 lookup /proc/self/environ\n3 lookup /proc/3/environ\n3 lookup .env\n3 lookup ~/.sshd",
        "3 exec 1 python3.11 -Im ensurepip\n4 exec 3 python3 -W x -c y\n4 write /v/site-packages/pip/a.py\n\
         4 write /v/site-packages/distutils-precedence.pth\n4 write /v/bin/pip\n4 decoy ~/.netrc",
        "3 exec 1 git init\n3 write /tmp/a/.git/config\n3 write /tmp/a/.bashrc\n3 write /workspace/.git/index",
        "2 write /workspace/node_modules/a/.github/workflows/a.yml\n2 write /workspace/node_modules/a/bin/sh",
        "3 exec 2 node b.js\n3 read /workspace/node_modules/a/b.js\n3 write /workspace/node_modules/a/index.js",
        "3 exec 2 git clone https://r.test/a\n4 exec 3 /usr/lib/git-core/git-remote-https\n4 dial",
        "3 exec 1 curl\n3 dial\n3 write /workspace/a.h\n4 exec 1 gcc a.h\n4 write /workspace/b\n5 exec 1 /workspace/b",
        "- upload https://r.test/-/npm/v1/security/advisories/bulk\n- modified /workspace/yarn.lock",
        "3 exec-as-root 1 sh\n4 exec-as-root 3 id\n- wildcard https://a.test/",
    ] {
        assert_eq!(names(&analyse(&format!("{NPM}{script}")).findings), [""; 0], "{script}");
    }
}

#[test]
fn a_finding_has_its_process_with_its_parents_and_its_lines() {
    let finding = analyse(&format!(
        "{NPM}3 exec 2 sh -c x\n4 exec 3 node b.js\n4 write ~/.bashrc\n4 write ~/.bashrc"
    ))
    .findings
    .remove(0);
    let commands = Vec::from_iter(finding.processes.iter().map(|it| it.argv.join(" ")));
    assert_eq!(commands, ["node b.js", "sh -c x", "node /usr/bin/npm install"]);
    assert_eq!(finding.lines, [7, 8]);
    // Policy files hold these, so the way that they are made must never change.
    assert_eq!(finding.id, blake3::hash(b"persistence.shell\0~/.bashrc\0b.js").to_hex()[..20]);
}

#[test]
fn the_base_excuses_only_the_same_program_and_never_missing_evidence() {
    let base = "7 exec 1 git config core.hooksPath .husky\n7 write /workspace/.git/config\n- flood\n\
        - wildcard https://a.test/\n- download https://a.test/a/-/a-1.0.0.tgz";
    let more = "9 exec 1 git config core.fsmonitor x\n9 write /workspace/.git/config\n\
        - wildcard https://b.test/\n- download https://a.test/a/-/a-1.0.1.tgz";
    let result = compared(&format!("{}\n{more}", base.replace('7', "8")), base, &[]);
    assert_eq!(
        names(&result.new.findings),
        [
            "persistence.git .git/config",
            "evidence.incomplete more write events than the ledger holds",
            "network.new_host b.test"
        ]
    );
    assert_eq!((result.in_base, result.new.findings[0].processes[0].pid), (1, 9));
    assert_eq!(Vec::from_iter(result.new_packages.iter().map(|it| &it.version)), ["1.0.1"]);
}

#[test]
fn no_number_of_accepted_findings_hides_another() {
    let accept = [Acceptance {
        id: None,
        rule: Some("network.new_host".into()),
        subject: Some("*.a.test".into()),
        reason: "known".into(),
    }];
    let change = |count| {
        String::from_iter((0..count).map(|it| format!("- refused //{it}.a.test\n")))
            + "- refused //z.test"
    };
    let result = compared(&change(100), "", &accept);
    assert_eq!(
        (names(&result.new.findings), result.accepted.len()),
        (vec!["network.new_host z.test".into()], 20)
    );
    assert_eq!(compared(&change(3000), "", &accept).new.findings[0].rule, "evidence.incomplete");
}

#[test]
fn the_docs_list_every_rule() {
    let docs = include_str!("../../../docs/vet.md");
    for rule in rules::ALL {
        let severity = hotcell_api::word(rule.severity);
        assert!(docs.contains(&format!("| `{}` | {severity} |", rule.id)), "{}", rule.id);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300, rng_seed: RngSeed::Fixed(19), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// Root in a guest can report anything.
    #[test]
    fn no_ledger_panics_and_a_run_has_nothing_that_it_lacks_itself(
        script in r"([1-4] (exec [1-4]|exit|outlive|lookup|read|write|modified|decoy|dial|download|upload) (/|\.\.|~|é|-| |sh|curl|mv|/proc/|/workspace|/tmp|\.ssh|node_modules|bin|-packages|\.pth|\?){0,7}\n){0,25}",
    ) {
        prop_assert_eq!(compared(&script, &script, &[]).new.findings, []);
    }
}
