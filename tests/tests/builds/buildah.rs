//! The same Dockerfile must give the same tree as buildah's.

use std::process::Command;

use hotcell_e2e::{Directory, Run};

use crate::{INTERNET, TINY, build_command, output};

const CONTEXT: &str = "set -e; umask 022
    mkdir -p dir/sub/empty ignored/deep packed/in
    for file in a.txt z.txt b.md 'with space' dir/script dir/sub/file dir/x.log dir/keep.log ignored/deep/file packed/in/file; do echo $file > \"$file\"; done
    chmod 755 dir/script; chmod 640 z.txt; ln -s ../a.txt dir/link; ln -s /absent dir/dangling
    tar -C packed --owner 3 --group 4 -czf archive.tar.gz in; rm -r packed";
const IGNORE: &str = "# A comment.\nignored\n**/*.log\n!dir/keep.log\n/Dockerfile\n.dockerignore\n";
/// Lists `/t`. The link count of a directory differs between filesystems.
const LIST: &str = r#"cd /t; find . -mindepth 1 | sort | while read -r path; do
    if [ -d "$path" ] && [ ! -L "$path" ]; then stat -c '%n/ %u:%g %a' "$path"
    else echo $(stat -c '%N %u:%g %a %h' "$path") $([ -L "$path" ] || md5sum < "$path"); fi
done"#;

pub fn buildah(storage: &Directory, arguments: &[&str]) -> String {
    storage.write("policy.json", r#"{"default": [{"type": "insecureAcceptAnything"}]}"#);
    let mut buildah = Command::new("buildah");
    buildah.args([
        "--storage-driver",
        "vfs",
        "--root",
        &storage.at("root"),
        "--runroot",
        &storage.at("run"),
    ]);
    buildah.arg(arguments[0]);
    // An emulated host has no policy of its own.
    if matches!(arguments[0], "build" | "from") {
        buildah.args(["--signature-policy", &storage.at("policy.json")]);
    }
    buildah
        .args(&arguments[1..])
        .envs([("BUILDAH_ISOLATION", "chroot"), ("TMPDIR", &storage.at(""))]);
    buildah.env_remove("SSL_CERT_FILE").run().ok().out()
}

#[test]
fn a_dockerfile_gives_the_same_tree_as_with_buildah_however_it_was_saved() {
    std::sync::LazyLock::force(&INTERNET);
    let (dockerfile, storage) =
        (include_str!("judged/stages"), Directory::with(&[("token", "a secret value")]));
    let context = Directory::with(&[("Dockerfile", dockerfile), (".dockerignore", IGNORE)]);
    context.sh(CONTEXT);
    let secret = format!("id=token,src={}", storage.at("token"));
    let options = ["--target", "final", "--build-arg", "WHO=you all", "--secret", &secret];
    let judge = ["build", "--layers", "--format", "docker", "--tag", "judged"];
    buildah(&storage, &[&judge[..], &options, &[&context.at("")]].concat());
    let container = buildah(&storage, &["from", "judged"]);
    let expected = buildah(&storage, &["run", container.trim(), "sh", "-c", LIST]);
    assert!(expected.lines().count() > 60, "{expected}");

    let built = build_command("judged", &context, &options).run().ok().json();
    let found = output("judged", LIST);
    let only_in = |one: &str, other: &str| {
        Vec::from_iter(one.lines().filter(|it| !other.lines().any(|line| line == *it))).join("\n")
    };
    assert!(
        found == expected,
        "only buildah:\n{}\nonly Hotcell:\n{}",
        only_in(&expected, &found),
        only_in(&found, &expected)
    );

    for (name, text) in [("Dockerfile", dockerfile), (".dockerignore", IGNORE)] {
        context.write(name, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }
    let again = build_command("judged", &context, &options).run().ok();
    assert_eq!(again.json()["digest"], built["digest"]);
    assert!(
        again.err().lines().all(|line| !line.contains(": line ") || line.ends_with("cached")),
        "{}",
        again.err()
    );
}

/// Debian 12's buildah has no here-documents.
#[test]
fn here_documents_and_cache_mounts_mean_what_they_mean_to_docker() {
    let dockerfile = format!(
        "FROM {TINY}\nARG WORD=set
RUN <<EOF\necho $WORD > /plain\necho $((1 << 3)) >> /plain\nEOF
RUN cat <<ONE > /first && cat <<-'TWO' > /second\n$WORD\nONE\n\t$WORD\n\tTWO
RUN <<EOF\n#!/bin/awk -f\nBEGIN {{ print \"awk\" > \"/script\" }}\nEOF
COPY <<expanded <<\"literal\" /copied/\n\"$WORD\"\nexpanded\n$WORD\nliteral
COPY round /
RUN --mount=type=cache,target=/cache,id=documents cat /round >> /cache/rounds; cp /cache/rounds /"
    );
    let context = Directory::with(&[("Dockerfile", &dockerfile)]);
    for (round, cached) in [("1\n", 0), ("2\n", 5)] {
        context.write("round", round);
        let log = build_command("documents", &context, &[]).run().ok().err();
        assert_eq!(
            log.lines().filter(|it| it.contains(": line ") && it.ends_with("cached")).count(),
            cached,
            "{log}"
        );
    }
    assert_eq!(
        output(
            "documents",
            "cat /plain /first /second /script /copied/* /rounds; test ! -e /cache"
        ),
        "set\n8\nset\n$WORD\nawk\n\"set\"\n$WORD\n1\n2\n"
    );
}
