//! Seeded sequences of operations, with a plain directory as the model.

use std::fs;
use std::path::Path;

use hotcell_e2e::{Directory, Run, operations};
use hotcell_protocol::ExportOptions;
use hotcell_source::Source;
use hotcell_store::{Digest, Store, pack};
use rustix::mount::{UnmountFlags, unmount};

use crate::daemon;

fn base_and_model(seed: u64) -> (Directory, Directory) {
    let base = Directory::empty();
    operations::perform(base.path(), &operations::base(seed));
    let model = base.copy();
    operations::perform(model.path(), &operations::edits(seed));
    (base, model)
}

fn stored(store: &Store, directory: &Path) -> Digest {
    let capture =
        hotcell_source::read(&Source::Directory(directory.into()), &Default::default()).unwrap();
    let upload = capture.plan_upload(|digests| Ok::<_, hotcell_source::Error>(digests.to_vec()));
    let mut bytes = Vec::new();
    upload.unwrap().write_pack(&mut bytes).unwrap();
    pack::import(store, bytes.as_slice(), |_| Ok(())).unwrap();
    capture.tree()
}

/// The agent's walk and the daemon's import, on a real overlay of this kernel.
#[test]
fn on_an_overlay() {
    let scratch = Directory::empty();
    let store = Store::open(&scratch.path().join("store")).unwrap();
    let mut moved_directories = 0;
    for seed in 0..150 {
        let ((base, model), layers) = (base_and_model(seed), Directory::empty());
        let [upper, work, merged] =
            ["upper", "work", "merged"].map(|name| layers.path().join(name));
        [&upper, &work, &merged]
            .into_iter()
            .for_each(|directory| fs::create_dir(directory).unwrap());
        hotcell_overlay::mount_workspace(&[base.path()], &upper, &work, &merged, false).unwrap();
        operations::perform(&merged, &operations::edits(seed));
        // A child that another test has just forked may still hold one of our descriptors.
        unmount(&merged, UnmountFlags::DETACH).unwrap();

        let mut stream = Vec::new();
        hotcell_overlay::export(&upper, base.path(), &ExportOptions::default(), &mut stream)
            .unwrap();
        let base_tree = stored(&store, base.path());
        let exported =
            hotcell_guests::import(&store, base_tree, 1 << 20, stream.as_slice()).unwrap();
        let differences = hotcell_store::diff(&store, stored(&store, model.path()), exported.tree);
        assert_eq!(differences.unwrap(), [], "seed {seed}");

        let is_redirect = |path: &Path| {
            rustix::fs::lgetxattr(path, "trusted.overlay.redirect", &mut [0; 256]).is_ok()
        };
        moved_directories += Directory::snapshot_of(&upper)
            .keys()
            .filter(|path| is_redirect(&upper.join(path)))
            .count();
    }
    assert!(moved_directories > 30, "the sequences moved only {moved_directories} directories");
}

#[test]
fn through_a_microvm() {
    for seed in 1050..1056 {
        let (base, model) = base_and_model(seed);
        let script = operations::as_perl(&operations::edits(seed));
        let run = daemon()
            .command(&["run", "--repo", &base.at(""), "--apply", "perl", "-e", &script])
            .run()
            .ok();
        assert_eq!(base.snapshot(), model.snapshot(), "seed {seed}");
        let checkout = Directory::empty();
        daemon().hotcell(&["checkout", &run.task(), &checkout.at("")]).ok();
        assert_eq!(checkout.snapshot(), model.snapshot(), "seed {seed}");
    }
}
