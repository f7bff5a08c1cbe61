use hotcell_source::{Capture, Error};
use hotcell_store::{Store, pack};

use crate::support::*;

/// Returns how many digests each question had, and how many objects were sent.
fn send(capture: &Capture, store: &Store) -> (Vec<usize>, u64) {
    let mut questions = Vec::new();
    let upload = capture.plan_upload(|digests| {
        questions.push(digests.len());
        Ok::<_, Error>(store.missing(digests).unwrap())
    });
    let (upload, mut bytes) = (upload.unwrap(), Vec::new());
    upload.write_pack(&mut bytes).unwrap();
    assert_eq!(pack::import(store, bytes.as_slice(), |_| Ok(())).unwrap(), upload.objects());
    assert_eq!(bytes.len() as u64, 8 + upload.bytes() + 9 * (upload.objects() + 1));
    assert_eq!(upload.is_empty(), upload.objects() == 0);
    assert_eq!(store.missing(&[capture.tree()]).unwrap(), []);
    (questions, upload.objects())
}

#[test]
fn only_what_is_missing_is_asked_about_and_sent() {
    let dir = Scratch::new("put in/a/deep/x in/b/y; cp -r in/a/deep in/same");
    let store = Store::open(&dir.path("store")).unwrap();
    assert_eq!(send(&capture(&dir.directory("in")), &store), (vec![1, 3, 2], 6));
    assert_eq!(send(&capture(&dir.directory("in")), &store), (vec![1], 0));
    dir.sh("echo edit >in/b/y");
    assert_eq!(send(&capture(&dir.directory("in")), &store), (vec![1, 3, 1], 3));
}

#[test]
fn a_wide_level_is_asked_about_in_parts() {
    let dir = Scratch::new("for n in $(seq 10001); do echo $n >$n; done");
    let mut questions = Vec::new();
    let capture = capture(&dir.directory("."));
    let upload = capture.plan_upload(|digests| {
        questions.push(digests.len());
        Ok::<_, Error>(digests.to_vec())
    });
    assert_eq!(upload.unwrap().objects(), 10_002);
    assert_eq!(questions, [1, 10_000, 1]);
}

#[test]
fn a_file_that_changes_before_it_is_sent_is_an_error() {
    for change in [
        "echo SUB/FILE >sub/file",
        "echo more >>sub/file",
        "rm sub/file",
        "rm sub/file; mkfifo sub/file",
        "mv sub other; ln -s other sub",
    ] {
        let dir = Scratch::new("put sub/file");
        let capture = capture(&dir.directory("."));
        dir.sh(change);
        let message = whole_pack(&capture).unwrap_err().to_string();
        assert!(message.contains("sub/file\" changed while it was read"), "{change}: {message}");
    }
}

#[test]
fn a_capture_can_be_sent_from_another_thread() {
    let dir = Scratch::new("new_repo .; put a; commit");
    let capture = std::sync::Arc::new(capture(&dir.revision(".", "HEAD")));
    let expected = whole_pack(&capture).unwrap();
    assert_eq!(std::thread::spawn(move || whole_pack(&capture).unwrap()).join().unwrap(), expected);
}
