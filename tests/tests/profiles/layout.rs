//! The layout that `docs/architecture.md` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Their modules are layers. The other crates are small, or are many commands side by side.
const LAYERED: [&str; 4] = ["tenant", "guests", "engine", "cluster"];

fn crate_dir(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../orchestrator").join(name)
}

fn sources(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

#[test]
fn no_module_of_the_daemon_depends_on_itself_through_another() {
    for name in LAYERED {
        let mut uses = BTreeMap::<String, BTreeSet<String>>::new();
        for path in fs::read_dir(crate_dir(name).join("src")).unwrap().map(|it| it.unwrap().path())
        {
            let (module, text) = (path.file_stem().unwrap().to_str().unwrap(), sources(&path));
            let used =
                text.split("crate::").skip(1).filter_map(|rest| Some(rest.split_once("::")?.0));
            uses.insert(module.into(), used.filter(|it| *it != module).map(Into::into).collect());
        }
        // Modules that use none of the remaining ones are peeled off, and only cycles can stay.
        while let Some(lowest) =
            uses.keys().find(|it| uses[*it].iter().all(|used| !uses.contains_key(used)))
        {
            uses.remove(&lowest.clone());
        }
        assert!(uses.is_empty(), "{name}: {uses:?}");
    }
}

#[test]
fn clients_do_not_depend_on_the_engine_nor_the_engine_on_the_fleet() {
    let depends = |name: &str, on: &str| {
        let manifest = fs::read_to_string(crate_dir(name).join("Cargo.toml")).unwrap();
        manifest.contains(&format!("hotcell-{on}."))
    };
    assert!(depends("cluster", "engine") && depends("cluster", "fleet"));
    for name in ["api", "home", "records", "tenant", "guests", "engine"] {
        assert!(!depends(name, "fleet") && !depends(name, "cluster"), "{name}");
    }
    assert!(!depends("cli", "engine") && !depends("report", "engine"));
}
