//! What an image or a Dockerfile says about its service.

use hotcell_e2e::internet::Web;
use hotcell_e2e::service::Visitor;
use hotcell_e2e::{Directory, Run, eventually, text};
use serde_json::{Value, json};

use crate::buildah::buildah;
use crate::{DAEMON, INTERNET, TINY, build};

#[test]
fn a_dockerfile_deploys_as_it_is() {
    let dockerfile = format!(
        r#"FROM {TINY}
WORKDIR /site
RUN echo served > index.html
ARG PORT=8080
EXPOSE $PORT/tcp 53/udp
HEALTHCHECK --interval=1s --retries=1 CMD test ! -e /tmp/sick || ! rm /tmp/sick
ENTRYPOINT ["busybox", "httpd", "-f"]
CMD ["-p", "8080"]
"#
    );
    build("site", &dockerfile, &[]).ok();
    let (api, service) =
        (DAEMON.api(), DAEMON.hotcell(&["service", "deploy", "site", "--json"]).ok().json());
    let visitor = Visitor::of(&api, &service);
    assert_eq!(service["revisions"][0]["command"], json!(["busybox", "httpd", "-f", "-p", "8080"]));
    assert_eq!(visitor.get("/").text(), "served\n");

    let id = text(&api.get("sandboxes?label=hotcell.service=site").ok()["sandboxes"][0]["sandbox"]);
    DAEMON.exec(&id, &[], "echo > /tmp/sick").run().ok();
    eventually("its health check restarts it", || {
        (api.get(&format!("sandboxes/{id}")).ok()["health"]["restarts"] == 1).then_some(())
    });
    assert_eq!(visitor.get("/").text(), "served\n");

    // The service keeps its template, though the name moves on, and a task starts no service.
    let builds = api.get("builds").ok()["builds"].take();
    let digest = &service["revisions"][0]["template_digest"];
    assert!(builds.as_array().unwrap().iter().any(|it| it["template"] == *digest), "{builds}");
    DAEMON
        .sh(&Directory::empty(), &["--template", "site"], "busybox ps | busybox grep 'http[d]'")
        .exits(1);
    DAEMON.hotcell(&["service", "deploy", "site", "--port", "81", "--", "-p", "81"]).ok();
    DAEMON.hotcell(&["template", "rm", "site"]).ok();
    DAEMON.hotcell(&["service", "rollback", "site"]).ok();
    assert_eq!(visitor.get("/").text(), "served\n");
    DAEMON.hotcell(&["service", "rm", "site"]).ok();
}

#[test]
fn the_defaults_are_those_that_buildah_gives_an_image() {
    let config = json!({ "Entrypoint": ["init"], "Cmd": ["serve"], "ExposedPorts": { "80/tcp": {}, "53/udp": {} },
        "Healthcheck": { "Test": ["CMD", "check"], "Interval": 5_000_000_000_u64 } });
    INTERNET.web.publish_image("serving", &[&Web::layer_of(&[])], config);
    let import = DAEMON.hotcell(&[
        "template",
        "import",
        "--json",
        "--pool",
        "0",
        "serving",
        "web.test/serving",
    ]);
    let imported = import.ok().json()["settings"]["image_service"].take();
    let health =
        json!({ "command": ["check"], "interval_ms": 5000, "timeout_ms": null, "retries": null });
    assert_eq!(
        imported,
        json!({ "entrypoint": ["init"], "cmd": ["serve"], "ports": [80], "health": health, "start_period_ms": 0 })
    );

    let base = "FROM scratch AS base\nENTRYPOINT [\"init\"]\nCMD [\"serve\"]\nEXPOSE 80\nFROM base\nWORKDIR /w\n";
    for lines in [
        "ENTRYPOINT [\"other\"]",
        "CMD exec a \\\n  $B\nEXPOSE 81 82/udp",
        "CMD [\"a\"]\nENTRYPOINT b c",
    ] {
        let directory = Directory::with(&[("Dockerfile", &format!("{base}{lines}\n"))]);
        let (storage, context) = (Directory::empty(), directory.at(""));
        buildah(&storage, &["build", "--format=docker", "--tag=judged", &context]);
        let image = buildah(&storage, &["inspect", "--type", "image", "judged"]);
        let theirs = &serde_json::from_str::<Value>(&image).unwrap()["Docker"]["config"];
        let ours = build("judged-defaults", &format!("{base}{lines}\n"), &[]).ok().json()["settings"]["image_service"].take();
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let ports = theirs["ExposedPorts"]
            .as_object()
            .unwrap()
            .keys()
            .filter_map(|it| it.strip_suffix("/tcp")?.parse().ok());
        assert_eq!(
            json!([ours["entrypoint"], ours["cmd"], ours["ports"]]),
            json!([
                list(&theirs["Entrypoint"]),
                list(&theirs["Cmd"]),
                Vec::<u16>::from_iter(ports)
            ]),
            "{lines}"
        );
    }
    build("judged-defaults", &format!("{base}HEALTHCHECK --interval=soon CMD true"), &[])
        .refuses(&["line 7", "--interval=soon"]);
}
