//! `template save`.

use hotcell_e2e::{Directory, Run};

use crate::{DAEMON, output};

#[test]
fn a_saved_sandbox_gives_its_files_outside_the_workspace_to_any_repository() {
    let id = DAEMON.sandbox(&Directory::with(&[("private", "")]), &[]);
    let prepare = "mkdir ~/tools; echo one > ~/tools/a; ln -s a ~/tools/b; rm ~/.bashrc; touch edited /artifacts/log";
    DAEMON.exec(&id, &[], prepare).run().ok();
    DAEMON.hotcell(&["template", "save", &id, "prepared", "--pool", "0"]).ok();
    DAEMON.exec(&id, &[], "echo two > ~/tools/a; test -e edited").run().ok();
    DAEMON.hotcell(&["sandbox", "rm", &id]).ok();
    let look =
        "cat ~/tools/b; stat -c %U ~/tools; test ! -e ~/.bashrc && find . /artifacts -mindepth 1";
    assert_eq!(output("prepared", look), "one\nuser\n");
    DAEMON.hotcell(&["template", "save", &id, "prepared"]).refuses(&[&id]);
}

#[test]
fn a_sandbox_that_has_written_a_secret_is_not_saved() {
    let secret = Directory::with(&[("token", "a secret value")]);
    let id = DAEMON
        .sandbox(&Directory::empty(), &["--secret", &format!("TOKEN=@{}", secret.at("token"))]);
    DAEMON.exec(&id, &[], "cp /run/secrets/TOKEN ~/.netrc").run().ok();
    DAEMON.hotcell(&["template", "save", &id, "leaky"]).refuses(&["secret"]);
    DAEMON.exec(&id, &[], "rm -f ~/.netrc").run().ok();
    DAEMON.hotcell(&["template", "save", &id, "leaky", "--pool", "0"]).ok();
    assert_eq!(output("leaky", "ls /run/secrets 2> /dev/null; true"), "");
    DAEMON.hotcell(&["sandbox", "rm", &id]).ok();
}
