//! E2B's snapshots and garbage collection.

use hotcell_e2e::{Directory, Instance, Run, text};
use serde_json::json;

#[test]
fn a_snapshot_keeps_its_git_directory_and_its_trust() {
    let instance = Instance::start_small("snapshot-roots", 1, "");
    let (api, repository) = (instance.api(), Directory::committed(&[("file", "text")]));
    let options = ["--with-git", "--trust", "internal", "--profile", "microvm"];
    let git_dir = instance.result(&repository, &options, "true", 0)["git_dir"].take();
    let sandbox = instance.sandbox(&repository, &options);
    api.post(&format!("/sandboxes/{sandbox}/snapshots"), json!({ "name": "saved" })).ok();
    instance.hotcell(&["sandbox", "rm", &sandbox]).ok();
    let missing_after_gc = || {
        instance.hotcell(&["gc", "--max-age", "0s"]).ok();
        api.post("objects/missing", json!({ "digests": [git_dir] })).ok()["digests"].take()
    };
    assert_eq!(missing_after_gc(), json!([]));

    let outside = instance.tenant("default", "admin");
    for route in ["/sandboxes", "/v2/sandboxes"] {
        assert_eq!(outside.post(route, json!({ "templateID": "saved" })).status, 403);
    }
    assert_eq!(outside.send("DELETE", "/templates/saved", "").status, 403);
    let started = text(&api.post("/sandboxes", json!({ "templateID": "saved" })).ok()["sandboxID"]);
    instance.exec(&started, &[], "git cat-file -e HEAD:file").run().ok();
}
