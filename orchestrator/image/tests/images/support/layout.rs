//! Image layouts that `umoci` makes.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use hotcell_image::{Config, Digest, FetchError, FetchOptions, Image, Limits, fetch};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::layer::{dir, file, tar, unpacked, unpacked_tars};
use super::run;

/// The layout is `oci` in a directory of its own, and its image is `v1`.
pub struct Layout(TempDir);

impl Layout {
    pub fn new(tars: &[Vec<u8>]) -> Self {
        let layout = Self(tempfile::tempdir().unwrap());
        layout.sh("umoci init --layout oci && umoci new --image oci:v1");
        for tar in tars {
            fs::write(layout.path("layer.tar"), tar).unwrap();
            layout.sh("umoci raw add-layer --image oci:v1 layer.tar");
        }
        layout
    }

    /// The image that [`assert_is_sample`] knows.
    pub fn sample() -> Self {
        let layout = Self::new(&sample_tars());
        layout.sh("umoci config --image oci:v1 --architecture amd64 --config.env A=b \
             --config.user app:staff --config.workingdir /srv");
        layout
    }

    /// Adds `arm`, and the indexes `multi`, which lists it before `v1`, and `foreign`.
    pub fn add_platforms(&self) {
        self.sh("umoci config --image oci:v1 --tag arm --architecture arm64");
        let on = |tag, architecture| {
            let mut descriptor = self.descriptor(tag);
            descriptor["platform"] = json!({"os": "linux", "architecture": architecture});
            descriptor["annotations"] = json!({});
            descriptor
        };
        let media_type = "application/vnd.oci.image.index.v1+json";
        let (arm, amd) = (on("arm", "arm64"), on("v1", "amd64"));
        for (tag, manifests) in [("multi", json!([arm, amd])), ("foreign", json!([arm]))] {
            let index =
                json!({"schemaVersion": 2, "mediaType": media_type, "manifests": manifests});
            self.add(tag, media_type, &index);
        }
    }

    pub fn add(&self, tag: &str, media_type: &str, document: &Value) {
        let bytes = document.to_string();
        let digest = json!(Digest::sha256(bytes.as_bytes()));
        fs::write(self.blob(&digest), &bytes).unwrap();
        let mut index = read_json(self.path("oci/index.json"));
        index["manifests"].as_array_mut().unwrap().push(json!({
            "mediaType": media_type, "digest": digest, "size": bytes.len(),
            "annotations": {"org.opencontainers.image.ref.name": tag},
        }));
        fs::write(self.path("oci/index.json"), index.to_string()).unwrap();
    }

    pub fn descriptor(&self, tag: &str) -> Value {
        let index = read_json(self.path("oci/index.json"));
        let is_it =
            |found: &&Value| found["annotations"]["org.opencontainers.image.ref.name"] == tag;
        index["manifests"].as_array().unwrap().iter().find(is_it).unwrap().clone()
    }

    pub fn manifest(&self) -> Value {
        read_json(self.blob(&self.descriptor("v1")["digest"]))
    }

    pub fn blob(&self, digest: &Value) -> PathBuf {
        self.path("oci/blobs").join(digest.as_str().unwrap().replace(':', "/"))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn sh(&self, script: &str) -> String {
        run(Command::new("sh").args(["-ec", script]).current_dir(&self.0))
    }

    /// This directory's `config.json` is the credential file. There is no cache.
    pub fn options(&self) -> FetchOptions {
        FetchOptions {
            credential_files: vec![self.path("config.json")],
            scratch_dir: self.path(""),
            cache_dir: None,
            first_retry: Duration::from_millis(1),
            ..FetchOptions::from_environment()
        }
    }

    /// `./` in `source` is this directory.
    pub fn fetch(&self, source: &str) -> Result<Image, FetchError> {
        let source = source.replace("./", &format!("{}/", self.0.path().display())).parse()?;
        let scratch = tempfile::tempdir().unwrap();
        let options = FetchOptions { scratch_dir: scratch.path().into(), ..self.options() };
        let image = fetch(&source, &options, drop);
        assert_eq!(fs::read_dir(scratch).unwrap().count(), 0);
        image
    }
}

fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// One layer occurs twice, as empty ones often do.
fn sample_tars() -> [Vec<u8>; 3] {
    let twice = tar(&[dir("srv"), file("srv/a", "a".repeat(300_000)), file("srv/b", "b")]);
    [twice.clone(), tar(&[file("c", "c"), file("srv/.wh.a", "")]), twice]
}

pub fn assert_is_sample(image: Image) {
    let (user, working_dir) = (Some("app:staff".into()), Some("/srv".into()));
    assert_eq!(
        image.config,
        Config { env: vec!["A=b".into()], user, working_dir, ..Config::default() }
    );
    let layers = image.layers.into_iter().map(|it| (it.file, it.compression, it.diff_id));
    let (found, _) = unpacked(&Vec::from_iter(layers), Limits::default()).unwrap();
    let (expected, _) = unpacked_tars(&sample_tars()).unwrap();
    assert!(fs::read(found).unwrap() == fs::read(expected).unwrap());
}
