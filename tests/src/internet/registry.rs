//! Small images of this machine's own programs, which the web server serves as a registry would.

use std::process::Command;

use serde_json::{Value, json};

use super::Web;
use crate::{Directory, Run};

/// Copies busybox and the programs in `$@` to `root`, with their libraries. The emulated host has
/// its busybox in `/opt/hotcell`.
const MAKE_ROOT: &str = r#"
    mkdir -p root/bin root/etc root/home root/root root/tmp; chmod 755 root; chmod 1777 root/tmp
    cp "$(PATH=$PATH:/opt/hotcell command -v busybox)" root/bin/
    for applet in $(root/bin/busybox --list); do [ -e root/bin/$applet ] || ln -s busybox root/bin/$applet; done
    for program; do
        rm -f root/bin/$program; cp -L "$(command -v $program)" root/bin/
        for library in $(ldd root/bin/$program | grep -o '/[^ ]*'); do install -D $library root$library; done
    done
    echo root:x:0:0::/root:/bin/sh > root/etc/passwd; echo root:x:0: > root/etc/group
    tar -C root --owner 0 --group 0 -cf layer.tar .
"#;

impl Web {
    /// Returns a layer that has busybox and `programs`.
    pub fn layer_of(programs: &[&str]) -> Vec<u8> {
        let work = Directory::empty();
        Command::new("sh")
            .args(["-ec", MAKE_ROOT, "sh"])
            .args(programs)
            .current_dir(work.path())
            .run()
            .ok();
        std::fs::read(work.at("layer.tar")).unwrap()
    }

    /// Serves these tar archives as the image `NAME:latest`. Returns the digests of its layers.
    pub fn publish_image(&self, name: &str, layers: &[&[u8]], config: Value) -> Vec<String> {
        let store = |directory: &str, kind: &str, content: &[u8]| {
            let file = format!("v2/{name}/{directory}/latest");
            self.files.write(&file, content);
            let sum = Command::new("sha256sum").arg(self.files.at(&file)).run().ok().out();
            let digest = format!("sha256:{}", &sum[..64]);
            self.files.write(format!("v2/{name}/{directory}/{digest}"), content);
            json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": content.len() })
        };
        let layers: Vec<_> =
            layers.iter().map(|layer| store("blobs", "layer.v1.tar", layer)).collect();
        let digests: Vec<_> = layers.iter().map(|layer| crate::text(&layer["digest"])).collect();
        let rootfs = json!({ "type": "layers", "diff_ids": digests });
        // Buildah needs an entry for each layer.
        let history = vec![json!({ "created": "2026-01-01T00:00:00Z" }); layers.len()];
        let config = json!({
            "architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs, "history": history,
        });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": store("blobs", "config.v1+json", config.to_string().as_bytes()),
            "layers": layers,
        });
        store("manifests", "manifest.v1+json", manifest.to_string().as_bytes());
        self.files.write("v2/index.html", "{}");
        digests
    }
}
