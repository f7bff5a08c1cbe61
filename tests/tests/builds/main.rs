//! Templates from Dockerfiles, dev containers and sandboxes, and what their guests are like.
//! `scripts/test` runs these on containers, and without `--quick` on microVMs too.

mod bad_input;
mod buildah;
mod devcontainers;
mod guests;
mod network;
mod saving;
mod services;
mod sharing;

use std::process::Command;
use std::sync::LazyLock;

use hotcell_e2e::internet::{Internet, Web};
use hotcell_e2e::{Directory, Instance, Outcome, Run};
use serde_json::json;

/// An image with busybox alone, and a directory in its `PATH` that `/etc/profile` would drop.
const TINY: &str = "web.test/tiny";

static INTERNET: LazyLock<Internet> = LazyLock::new(|| {
    let internet = Internet::around_this_process();
    internet.web.publish_image(
        "tiny",
        &[&Web::layer_of(&[])],
        json!({ "Env": ["PATH=/opt/bin:/bin"] }),
    );
    internet
});
/// `scripts/test` stops it.
static DAEMON: LazyLock<Instance> = LazyLock::new(|| {
    let instance =
        Instance::small("builds", 0, "[egress.sets]\nfiles = ['api.test', '*.cdn.test']");
    INTERNET.up(&instance);
    instance
});

fn build_command(name: &str, context: &Directory, options: &[&str]) -> Command {
    let build = ["template", "build", "--json", "--pool", "0", "--name", name, &context.at("")];
    let mut command = DAEMON.command(&[&build, options].concat());
    command.env_remove("SSL_CERT_FILE").env_remove("HTTPS_PROXY").env_remove("https_proxy");
    command
}

fn build(name: &str, dockerfile: &str, options: &[&str]) -> Outcome {
    build_command(name, &Directory::with(&[("Dockerfile", dockerfile)]), options).run()
}

/// The output of a script that must succeed in a task of `template`.
#[track_caller]
fn output(template: &str, script: &str) -> String {
    DAEMON.sh(&Directory::empty(), &["--template", template], script).ok().out()
}
