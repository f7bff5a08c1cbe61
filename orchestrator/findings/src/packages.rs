//! Names the package that a URL is the download of.

use std::sync::LazyLock;

use hotcell_api::Package;
use percent_encoding::percent_decode_str;
use regex::Regex;

/// For each ecosystem, the end of the path of its files. `N` stands for a name, and `V` for a version.
const LAYOUTS: [(&str, &str); 11] = [
    ("pypi", r"/(?<name>[\w.]+)-V-[^/]+\.whl"),
    ("npm", r"/(?<name>(?:@[^/]+/)?[^/]+)/-/(?:@[^/]+/)?[^/]+?-(?<version>\d+\.\d+\.\d[^/]*)\.tgz"),
    ("pypi", r"/(?:packages|simple)/(?:.*/)?N-V\.(?:tar\.gz|zip)"),
    ("cargo", r"/N-(?<version>\d+\.\d+\.\d[^/]*)\.crate"),
    ("cargo", r"/crates/N/V/download"),
    ("deb", r"/N_(?<version>[^/_]+)_[^/_]+\.deb"),
    ("gem", r"/N-V\.gem"),
    ("go", r"://[^/]+/(?<name>.+)/@v/(?<version>v[^/]+)\.zip"),
    ("maven", r"/N/(?<version>\d[^/]*)/[^/]+\.jar"),
    ("git", r"://(?<name>.+)/git-upload-pack"),
    ("archive", r"/N-v?V\.(?:tar\.\w+|tgz|zip)"),
];

static PATTERNS: LazyLock<Vec<(&str, Regex)>> = LazyLock::new(|| {
    let compile = |layout: &str| {
        let pattern = layout.replace('N', "(?<name>[^/]+?)").replace('V', r"(?<version>\d[^/-]*)");
        Regex::new(&format!("{pattern}$")).expect("a test compiles them")
    };
    LAYOUTS.iter().map(|(ecosystem, layout)| (*ecosystem, compile(layout))).collect()
});

pub fn named_by(url: &str) -> Option<Package> {
    // The query may be a signature, which differs in every run.
    let url = url.split('?').next().filter(|url| url.len() <= 1000)?;
    let decoded = percent_decode_str(url).decode_utf8_lossy();
    PATTERNS.iter().find_map(|(ecosystem, pattern)| {
        let parts = pattern.captures(&decoded)?;
        let [name, version] =
            ["name", "version"].map(|it| parts.name(it).map_or("", |it| it.as_str()).into());
        Some(Package { ecosystem: (*ecosystem).into(), name, version, url: url.into() })
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn files_of_packages_are_named_and_their_indexes_are_not() {
        for (path, expected) in [
            (
                "packages/ab/typing_extensions-4.12.2-py3-none-any.whl",
                "pypi typing_extensions 4.12.2",
            ),
            (
                "packages/ab/python-dateutil-2.9.0.post0.tar.gz?sig=1",
                "pypi python-dateutil 2.9.0.post0",
            ),
            ("@types%2fnode/-/node-20.1.0-rc.1.tgz", "npm @types/node 20.1.0-rc.1"),
            ("npm/base-64/-/base-64-1.0.0.tgz", "npm base-64 1.0.0"),
            ("crates/sha-1/sha-1-0.10.1.crate", "cargo sha-1 0.10.1"),
            ("pool/main/j/jq/jq_1.6-2.1_amd64.deb", "deb jq 1.6-2.1"),
            ("x.example/text/@v/v0.14.0.zip", "go x.example/text v0.14.0"),
            ("acme/app.git/git-upload-pack", "git r.example/acme/app.git "),
            ("files/zlib-1.3.tar.xz", "archive zlib 1.3"),
            ("simple/six/", ""),
            ("packages/ab/six-1.16.0-py3-none-any.whl.metadata", ""),
        ] {
            let named = super::named_by(&format!("https://r.example/{path}"));
            let named = named.map(|it| [it.ecosystem, it.name, it.version].join(" "));
            assert_eq!(named.unwrap_or_default(), expected, "{path}");
        }
    }
}
