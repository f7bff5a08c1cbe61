//! What an agent sends: the frames of its link, its reports, and the export of a workspace.

use std::collections::VecDeque;
use std::io::sink;

use hotcell_protocol::export::{Artifact, Entry, SpecialKind, take_record, write_record};
use hotcell_protocol::host::Link;
use hotcell_protocol::report::Report;
use hotcell_protocol::{Channel, Request, ServiceRequest, TreePath};
use hotcell_store::{Node, Store};
use tokio::io::{AsyncWriteExt, duplex};

use crate::block_on;
use crate::objects::with_store;

/// The first frame is the guest's welcome. The others find three calls open.
pub fn protocol(input: &[u8]) -> bool {
    let length = input.first().map_or(0, |it| usize::from(*it) + 4);
    let (welcome, frames) = input.split_at(length.min(input.len()));
    let (link, (mut guest, host)) = (Link::adopting(), duplex(input.len() + 1));
    let serve = async { link.close(link.serve(host, tokio::io::sink()).await) };
    let converse = async {
        let _ = guest.write_all(welcome).await;
        tokio::task::yield_now().await;
        let is_connected =
            tokio::select! { biased; it = link.connected() => it.is_ok(), () = async {} => false };
        let mut calls = Vec::new();
        if is_connected {
            calls.extend(link.adopted_calls().into_values());
            calls.extend([(); 3].map(|()| link.call(Request::Service(ServiceRequest::Find))));
        }
        let _ = guest.write_all(frames).await;
        drop(guest);
        let mut has_answer = false;
        for call in &calls {
            for channel in Channel::BOTH {
                let mut stream = VecDeque::new();
                while let Ok(Some(bytes)) = call.read(channel).await {
                    stream.extend(bytes);
                }
                let _ = take_record::<Artifact>(&mut stream.clone());
                while let Ok(Some(_)) = take_record::<Report>(&mut stream) {}
            }
            has_answer |= call.reply().await.is_ok();
        }
        has_answer
    };
    block_on(async { tokio::join!(biased; serve, converse).1 })
}

pub fn protocol_seeds() -> Vec<Vec<u8>> {
    let frame = |bytes: &[u8]| [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    let report = frame(&[1, 1, 0, 0, 4]);
    let data = [&[1, 1, 0, 0, report.len() as u8], &report[..], &[1]].concat();
    let (fresh, used) = (frame(&[1, 0, 0]), frame(&[1, 1, 1, 1, 1, 1, b'a', 0, 0]));
    Vec::from([fresh, used].map(|welcome| [welcome, frame(&data), frame(&[0, 1, 0])].concat()))
}

/// The changes apply to a base with a few files.
pub fn export(input: &[u8]) -> bool {
    with_store(|store: &Store| {
        let import = |base, bytes: &[u8]| hotcell_guests::import(store, base, 1 << 20, bytes);
        let base = import(Node::empty_digest(), &base()).unwrap().tree;
        let Ok(exported) = import(base, input) else { return false };
        store.totals(exported.tree).unwrap();
        let changes = hotcell_store::diff(store, base, exported.tree).unwrap();
        hotcell_store::patch::write(store, &changes, &mut sink()).unwrap();
        true
    })
}

pub fn export_seeds() -> Vec<Vec<u8>> {
    let changes = [
        Entry::Directory { path: path("d"), fresh: false },
        Entry::Deleted { path: path("d/link") },
        Entry::Moved { path: path("d/moved"), from: path("f") },
        Entry::Special { path: path("fifo"), kind: SpecialKind::Fifo },
        Entry::Ignored { top: path("target"), files: 1, bytes: 1 },
        Entry::HiddenByTask { path: path("hidden") },
        file("g", 2),
    ];
    vec![base(), encode(&changes, b"b\n")]
}

fn base() -> Vec<u8> {
    let link = Entry::Symlink { path: path("d/link"), target: b"../f".into() };
    encode(&[Entry::Directory { path: path("d"), fresh: true }, link, file("f", 2)], b"a\n")
}

pub fn encode(entries: &[Entry], content: &[u8]) -> Vec<u8> {
    let mut stream = Vec::new();
    entries.iter().chain([&Entry::End]).for_each(|entry| write_record(&mut stream, entry).unwrap());
    [&stream, content].concat()
}

pub fn file(name: &str, size: usize) -> Entry {
    Entry::File { path: path(name), executable: false, size: size as u64 }
}

fn path(text: &str) -> TreePath {
    TreePath::new(text).unwrap()
}
