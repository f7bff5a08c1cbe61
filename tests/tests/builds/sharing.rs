//! Images on one base share it on disk.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use hotcell_e2e::internet::Web;
use hotcell_e2e::{Directory, Run};
use serde_json::json;

use crate::{DAEMON, INTERNET};

#[test]
fn images_share_their_base_and_each_outlives_the_others() {
    let (api, base) = (DAEMON.tenant("sharer", "admin"), Web::layer_of(&[]));
    let as_tenant = |arguments: &[&str]| {
        DAEMON
            .command(arguments)
            .env("HOTCELL_KEY", api.key.as_ref().unwrap())
            .env_remove("SSL_CERT_FILE")
            .run()
            .ok()
    };
    let mut stored = Vec::new();
    for name in ["one", "two"] {
        let top = Directory::with(&[
            ("root/etc/name", name),
            ("root/bin/.wh.vi", ""),
            ("root/root/.wh..wh..opq", ""),
        ]);
        top.sh("chmod -R a+rX root; tar -C root --owner 0 --group 0 -cf layer.tar .");
        INTERNET.web.publish_image(
            name,
            &[&base, &std::fs::read(top.at("layer.tar")).unwrap()],
            json!({}),
        );
        let imported = as_tenant(&[
            "template",
            "import",
            "--json",
            "--pool",
            "0",
            name,
            &format!("web.test/{name}"),
        ]);
        stored.push(imported.json()["stored_bytes"].as_u64().unwrap());
    }
    let mut roots = DAEMON.files("data");
    roots.retain(|path| path.ends_with("root.ext4") && path.to_string_lossy().contains("/sharer."));
    let inodes: HashSet<_> = roots.iter().map(|path| path.metadata().unwrap().ino()).collect();
    assert!(
        roots.len() >= 2 && inodes.len() == 1 && stored[1] < stored[0] / 4,
        "{roots:?} {stored:?}"
    );

    as_tenant(&["template", "rm", "one"]);
    assert_eq!(api.get("templates/two").ok()["stored_bytes"], stored[0]);
    let repository = Directory::empty();
    let run = [
        "run",
        "--repo",
        &repository.at(""),
        "--template",
        "two",
        "--",
        "sh",
        "-c",
        "cat /etc/name; test ! -e /bin/vi",
    ];
    assert_eq!(as_tenant(&run).out(), "two");
}
