//! Layouts and archives.

use std::fs;

use hotcell_image::{Compression, Source, fetch};
use serde_json::{Value, json};

use crate::support::layout::{Layout, assert_is_sample};
use crate::support::refused;

const COPY: &str = "skopeo --insecure-policy copy oci:oci:v1";

#[test]
fn sources_have_the_syntax_of_skopeo() {
    let parse = |text: &str| text.parse::<Source>();
    let tag = Some("app:1".to_owned());
    assert_eq!(parse("oci:a/b").unwrap(), Source::Layout { dir: "a/b".into(), tag: None });
    assert_eq!(parse("docker-archive:f:app:1").unwrap(), Source::Archive { file: "f".into(), tag });
    assert_eq!(
        parse("alpine").unwrap(),
        parse("docker://docker.io/library/alpine:latest").unwrap()
    );
    for bad in ["", "oci:", "Upper", "a/../b", "a@sha256:12", "https://me:hunter2@a.test/b"] {
        assert!(!refused(parse(bad), "oci:DIR[:TAG]").contains("hunter2"));
    }
}

#[test]
fn a_layout_gives_its_image_with_gzip_or_zstd() {
    let layout = Layout::sample();
    layout.sh(&format!("{COPY} oci:zstd:v1 --dest-compress-format zstd"));
    let image = layout.fetch("oci:./oci").unwrap();
    assert_eq!(json!(image.digest), layout.descriptor("v1")["digest"]);
    assert_eq!(json!(image.layers[1].digest), layout.manifest()["layers"][1]["digest"]);
    assert_eq!(image.layers[1].compression, Compression::Gzip);
    assert_is_sample(image);
    let image = layout.fetch("oci:./zstd:v1").unwrap();
    assert_eq!(image.layers[1].compression, Compression::Zstd);
    assert_is_sample(image);
}

#[test]
fn progress_reaches_the_end_of_each_layer() {
    let layout = Layout::sample();
    let source = Source::Layout { dir: layout.path("oci"), tag: None };
    let mut seen = Vec::new();
    fetch(&source, &layout.options(), |progress| seen.push(progress)).unwrap();
    let ends = seen.iter().filter(|progress| progress.bytes == progress.size);
    assert_eq!(Vec::from_iter(ends.map(|end| (end.layer, end.layers))), [(1, 3), (2, 3), (3, 3)]);
}

#[test]
fn tags_and_platforms_choose_the_image() {
    let layout = Layout::sample();
    layout.add_platforms();
    assert_is_sample(layout.fetch("oci:./oci:multi").unwrap());
    refused(layout.fetch("oci:./oci"), "one of: arm, foreign, multi, v1");
    refused(layout.fetch("oci:./oci:v2"), "no image `v2`; it has: arm");
    refused(layout.fetch("oci:./oci:arm"), "is for linux/arm64, but Hotcell runs linux/amd64");
    refused(layout.fetch("oci:./oci:foreign"), "is for linux/arm64");
    refused(layout.fetch("oci:./missing"), "missing/index.json: No such file");
}

#[test]
fn every_blob_is_checked() {
    let layout = Layout::sample();
    let manifest = layout.manifest();
    for (what, descriptor) in [
        ("the manifest", &layout.descriptor("v1")),
        ("the configuration", &manifest["config"]),
        ("layer 2", &manifest["layers"][1]),
    ] {
        let path = layout.blob(&descriptor["digest"]);
        let good = fs::read(&path).unwrap();
        for (bad, words) in [
            ([b"x", &good[1..]].concat(), "has the digest"),
            (good[1..].to_vec(), "does not have the"),
            ([&good[..], b" "].concat(), "does not have the"),
        ] {
            fs::write(&path, bad).unwrap();
            refused(layout.fetch("oci:./oci"), &format!("{what} {words}"));
        }
        fs::write(&path, good).unwrap();
    }
}

#[test]
fn odd_manifests_are_refused() {
    let layout = Layout::sample();
    let cases: [(&str, Value, &str); 6] = [
        ("/layers/0/digest", json!("sha256:../../../\u{1b}"), "malformed"),
        ("/layers/0/digest", json!("md5:d41d8cd98f00b204e9800998ecf8427e"), "no sha256 or sha512"),
        ("/layers/0/size", json!(1u64 << 62), "passes the limit"),
        ("/layers/0/mediaType", json!("a.tar+gzip+encrypted"), "not encrypted"),
        ("/config/mediaType", json!("helm\n"), r"type `helm\n`"),
        ("/layers", json!([]), "it lists 3 layers, and the manifest 0"),
    ];
    for (index, (field, value, words)) in cases.into_iter().enumerate() {
        let mut manifest = layout.manifest();
        *manifest.pointer_mut(field).unwrap() = value;
        layout.add(&index.to_string(), "application/vnd.oci.image.manifest.v1+json", &manifest);
        refused(layout.fetch(&format!("oci:./oci:{index}")), words);
    }
}

#[test]
fn archives_of_the_old_form_give_their_image() {
    let layout = Layout::sample();
    layout.sh(&format!("{COPY} docker-archive:old.tar:app:1 && gzip -k old.tar"));
    for source in ["old.tar", "old.tar.gz", "old.tar:app:1"] {
        assert_is_sample(layout.fetch(&format!("docker-archive:./{source}")).unwrap());
    }
    refused(layout.fetch("docker-archive:./old.tar:app:2"), "it has: docker.io/library/app:1");

    // Docker names each layer `ID/layer.tar`, which skopeo writes as symlinks.
    layout.sh("mkdir x && tar -C x -xf old.tar && chmod -R u+w x");
    let mut manifest = fs::read_to_string(layout.path("x/manifest.json")).unwrap();
    for line in layout.sh("cd x && find . -type l -printf '%l %P\n'").lines() {
        let (target, link) = line.split_once(' ').unwrap();
        manifest = manifest.replace(target.trim_start_matches("../"), link);
    }
    assert_eq!(manifest.matches("/layer.tar").count(), 3);
    fs::write(layout.path("x/manifest.json"), manifest).unwrap();
    layout.sh("tar -C x -cf linked.tar . && sed -i s/aaaa/aaab/ x/*.tar && tar -C x -cf bad.tar .");
    assert_is_sample(layout.fetch("docker-archive:./linked.tar").unwrap());
    refused(layout.fetch("docker-archive:./bad.tar"), "layer 1 has the digest");
}

#[test]
fn archives_of_the_new_form_give_their_image() {
    let layout = Layout::sample();
    layout.sh(&format!("{COPY} oci-archive:oci.tar:v1"));
    assert_is_sample(layout.fetch("oci-archive:./oci.tar:v1").unwrap());

    let mut descriptor = layout.descriptor("v1");
    descriptor["annotations"]["io.containerd.image.name"] = json!("docker.io/library/app:v1");
    let manifest = layout.manifest();
    let path =
        |blob: &Value| format!("blobs/{}", blob["digest"].as_str().unwrap().replace(':', "/"));
    let layers = Vec::from_iter(manifest["layers"].as_array().unwrap().iter().map(path));
    let saved = json!([{"Config": path(&manifest["config"]), "RepoTags": null, "Layers": layers}]);
    fs::write(layout.path("oci/manifest.json"), saved.to_string()).unwrap();
    for (manifests, tag) in [(json!([descriptor]), ":app:v1"), (Value::Null, "")] {
        let index = json!({"schemaVersion": 2, "manifests": manifests});
        fs::write(layout.path("oci/index.json"), index.to_string()).unwrap();
        layout.sh("tar -C oci -cf new.tar .");
        assert_is_sample(layout.fetch(&format!("docker-archive:./new.tar{tag}")).unwrap());
    }
}

#[test]
fn what_is_no_saved_image_is_refused() {
    let layout = Layout::sample();
    layout.sh(&format!(
        "{COPY} docker-archive:old.tar && head -c 9000 old.tar >cut.tar && mkfifo pipe
         yes | head -c 2000 >text"
    ));
    refused(layout.fetch("docker-archive:./layer.tar"), "not `docker export`");
    refused(layout.fetch("docker-archive:./cut.tar"), "the archive");
    refused(layout.fetch("docker-archive:./text"), "the archive is malformed");
    refused(layout.fetch("docker-archive:./pipe"), "no regular file");
}
