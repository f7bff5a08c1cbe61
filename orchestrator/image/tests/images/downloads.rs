//! Registries that are busy or hang up, and the cache of layers.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use hotcell_image::{FetchOptions, fetch};
use serde_json::json;

use crate::support::layout::{Layout, assert_is_sample};
use crate::support::refused;
use crate::support::servers::{Mock, Request, serve};

fn name(registry: &Mock) -> String {
    format!("{}/app", registry.host)
}

fn offset(request: &Request) -> usize {
    let range = request.range.as_deref().unwrap_or("bytes=0-");
    range.strip_prefix("bytes=").unwrap().strip_suffix('-').unwrap().parse().unwrap()
}

#[test]
fn only_failures_that_may_pass_are_tried_again() {
    let layout = Layout::sample();
    let failures = ["503 Busy", "", "429 Slow\r\nRetry-After: 0", "502 Bad Gateway", "500 Oops"];
    let (count, serve) = (AtomicUsize::new(0), serve(&layout));
    let registry =
        Mock::start(move |request| match failures.get(count.fetch_add(1, Ordering::SeqCst) % 6) {
            Some(&status) => (status.into(), Vec::new()),
            None => serve(request),
        });
    assert_is_sample(layout.fetch(&name(&registry)).unwrap());

    for (status, words, requests) in [
        ("503 Busy", "answered 503", 6),
        ("", "cannot reach", 6),
        ("200 OK\r\nContent-Length: 9", "cannot read the manifest", 6),
        ("429 Slow\r\nRetry-After: 21600", "use a mirror", 1),
        ("404 Not Found", "has no `latest`", 1),
    ] {
        let registry = Mock::start(move |_| (status.into(), Vec::new()));
        refused(layout.fetch(&name(&registry)), words);
        assert_eq!(registry.requests().len(), requests, "{status}");
    }
}

#[test]
fn a_download_that_is_cut_anywhere_goes_on() {
    let layout = Layout::sample();
    for seed in 0..20 {
        let (serve, random) = (serve(&layout), Mutex::new(fastrand::Rng::with_seed(seed)));
        let is_first = AtomicBool::new(true);
        let registry = Mock::start(move |request| {
            let (mut random, (_, body)) = (random.lock().unwrap(), serve(request));
            let (wanted, size) = (offset(request), body.len());
            // A tag can move between two requests, so a manifest is fetched again from its start.
            if request.path.contains("/manifests/") {
                let end = [size, size / 2][usize::from(is_first.swap(false, Ordering::SeqCst))];
                return (format!("200 OK\r\nContent-Length: {size}"), body[..end].to_vec());
            }
            // A server may ignore the range, or start before it.
            let start = [wanted, 0, random.usize(..=wanted)][random.usize(..3)];
            let end = random.usize(wanted + 1..size + size / 4).min(size);
            let status = match start {
                0 => "200 OK".into(),
                _ => format!("206 Partial\r\nContent-Range: bytes {start}-{}/{size}", size - 1),
            };
            (format!("{status}\r\nContent-Length: {}", size - start), body[start..end].to_vec())
        });
        assert_is_sample(layout.fetch(&name(&registry)).unwrap());
        assert!(registry.requests().iter().any(|request| offset(request) > 0), "seed {seed}");
    }

    let serve = serve(&layout);
    let skips = Mock::start(move |request| match offset(request) {
        _ if request.path.contains("/manifests/") => serve(request),
        0 => ("200 OK\r\nContent-Length: 999".into(), serve(request).1[..10].to_vec()),
        _ => ("206 Partial\r\nContent-Range: bytes 11-998/999".into(), Vec::new()),
    });
    refused(layout.fetch(&name(&skips)), "resumed it at the wrong byte");
}

#[test]
fn a_layer_is_downloaded_once_from_each_registry() {
    let layout = Layout::sample();
    let manifest = Arc::new(Mutex::new(layout.manifest()));
    let start = || {
        let (serve, manifest) = (serve(&layout), manifest.clone());
        Mock::start(move |request| match request.path.contains("/manifests/") {
            true => ("200 OK".into(), manifest.lock().unwrap().to_string().into()),
            false => serve(request),
        })
    };
    let layers_from = |registry: &Mock, cache: &str| {
        let before = registry.requests().len();
        let options = FetchOptions { cache_dir: Some(layout.path(cache)), ..layout.options() };
        assert_is_sample(fetch(&name(registry).parse().unwrap(), &options, drop).unwrap());
        // The manifest and the configuration are always fetched.
        registry.requests().len() - before - 2
    };
    let registry = start();
    // Two of the sample's three layers are the same.
    assert_eq!(layers_from(&registry, "cache"), 2);
    assert_eq!(layers_from(&registry, "cache"), 0);
    assert_eq!(layout.sh("stat --format %a cache cache/*"), "700\n600\n600\n");

    layout.sh("set -- cache/*; printf x | dd conv=notrunc of=$1; truncate --size 5 $2");
    assert_eq!(layers_from(&registry, "cache"), 2);
    assert_eq!(layers_from(&registry, "cache"), 0);
    assert_eq!(fs::read_dir(layout.path("cache")).unwrap().count(), 2);

    assert_eq!(layers_from(&start(), "cache"), 2);
    assert_eq!(layers_from(&registry, "oci/index.json/unwritable"), 3);
    manifest.lock().unwrap()["layers"][1]["urls"] = json!(["https://elsewhere.test/"]);
    assert_eq!(layers_from(&registry, "cache"), 1);
}
