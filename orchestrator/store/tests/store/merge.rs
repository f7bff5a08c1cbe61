//! Git judges the merge of texts.

use std::process::Command;

use fastrand::Rng;
use hotcell_store::merge::{Sides, merge_file};
use hotcell_store::{Digest, Item, Kind};

/// No line repeats, so the changes between two versions are the same for any diff.
fn edited(base: &[String], random: &mut Rng, side: &str) -> String {
    let mut text = String::new();
    for (number, line) in base.iter().enumerate() {
        match random.u8(..24) {
            0 => {}
            1 => text += &format!("{side} {number}\n"),
            2 => text += &format!("{line}{side} after {number}\n"),
            3 => text += &format!("both {number}\n"),
            _ => text += line,
        }
    }
    if random.u8(..8) == 0 { text.trim_end().into() } else { text }
}

#[test]
fn a_merge_conflicts_when_gits_does_and_otherwise_gives_the_same_text() {
    let (dir, mut clean) = (tempfile::tempdir().unwrap(), 0);
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let base = Vec::from_iter((0..random.usize(..16)).map(|number| format!("line {number}\n")));
        let texts = [
            edited(&base, &mut random, "ours"),
            base.concat(),
            edited(&base, &mut random, "theirs"),
        ];
        let names = ["ours", "base", "theirs"];
        names
            .iter()
            .zip(&texts)
            .for_each(|(name, text)| std::fs::write(dir.path().join(name), text).unwrap());
        let git = Command::new("git")
            .args(["merge-file", "--stdout"])
            .args(names)
            .current_dir(&dir)
            .output()
            .unwrap();

        let item = |text: &String| Item {
            kind: Kind::File,
            size: text.len() as u64,
            digest: Digest::of_blob(text.as_bytes()),
        };
        let read = |wanted: Item| {
            texts
                .iter()
                .find(|text| item(text) == wanted)
                .map(|text| text.clone().into_bytes())
                .ok_or(())
        };
        let [ours, base, theirs] = texts.each_ref().map(item);
        let labels = Sides { ours: "ours", theirs: "theirs" };
        let merged = merge_file(Some(base), Sides { ours, theirs }, labels, read).unwrap().unwrap();
        assert_eq!(merged.has_markers, !git.status.success(), "{texts:?}");
        if !merged.has_markers {
            assert_eq!(merged.item.digest, Digest::of_blob(&git.stdout), "{texts:?}");
            clean += 1;
        }
    }
    assert!((100..250).contains(&clean), "{clean}");
}
