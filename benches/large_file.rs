//! Passes a 2 GiB file through each stage of the CLI and the daemon, in this process and without a
//! VM. It prints how much each stage raises the peak resident memory.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hotcell_e2e::privileges::Process;
use hotcell_protocol::{ExportOptions, TreePath};
use hotcell_runtime::drive::{Image, ImageEntry};
use hotcell_source::Source;
use hotcell_store::apply::{Checked, Plan};
use hotcell_store::{Node, Store, diff, lookup, pack, patch};

const FILE_BYTES: u64 = 2 << 30;

fn main() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let [input, empty, output] = ["input", "empty", "output"].map(|name| dir.path().join(name));
    [&input, &empty].into_iter().try_for_each(fs::create_dir)?;
    let mut noise = blake3::Hasher::new().finalize_xof().take(FILE_BYTES);
    io::copy(&mut noise, &mut File::create(input.join("large"))?)?;
    let (store, path) = (Store::open(&dir.path().join("store"))?, TreePath::new("large")?);

    let tree = stage("read, upload and store", || upload(&input, &store))?;
    let item = lookup(&store, tree, &path)?.context("the file was not stored")?;
    stage("write its drive", || {
        let mut image = Image::default();
        image.add(
            &path,
            ImageEntry::File { executable: false, size: item.size, content: item.digest },
        );
        let copy =
            |digest: &_, mut target: &mut dyn Write| Ok(store.copy_blob(*digest, &mut target)?);
        Ok(fs::remove_file(image.write(&dir.path().join("drive"), copy)?.path)?)
    })?;
    let exported = stage("export and import as a change", || {
        piped(
            |mut pipe| {
                Ok(hotcell_overlay::export(&input, &empty, &ExportOptions::default(), &mut pipe)?)
            },
            |pipe| Ok(hotcell_guests::import(&store, Node::empty_digest(), FILE_BYTES, pipe)?),
        )
    })?;
    ensure!(exported.tree == tree, "the file changed on its way");
    let changes = diff(&store, Node::empty_digest(), tree)?;
    stage("write a patch", || Ok(patch::write(&store, &changes, &mut io::sink())?))?;
    stage("download and apply", || {
        let Checked::Ready(mut plan) = Plan::new(&output, changes)? else { bail!("a conflict") };
        let (size, mut content) = store.blob(item.digest)?;
        plan.stage(size, &mut content)?;
        Ok(plan.commit().map(drop)?)
    })
}

fn upload(directory: &Path, store: &Store) -> Result<hotcell_store::Digest> {
    let capture = hotcell_source::read(&Source::Directory(directory.into()), &Default::default())?;
    let upload = capture.plan_upload(|digests| anyhow::Ok(store.missing(digests)?))?;
    piped(|pipe| Ok(upload.write_pack(pipe)?), |pipe| Ok(pack::import(store, pipe, |_| Ok(()))?))?;
    Ok(capture.tree())
}

fn piped<T>(
    write: impl FnOnce(BufWriter<io::PipeWriter>) -> Result<()> + Send,
    read: impl FnOnce(io::PipeReader) -> Result<T>,
) -> Result<T> {
    let (reader, writer) = io::pipe()?;
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| write(BufWriter::new(writer)));
        let value = read(reader)?;
        writing.join().ok().context("the writer panicked")?.map(|()| value)
    })
}

fn stage<T>(name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // Writing 5 resets the peak resident size to the current one.
    fs::write("/proc/self/clear_refs", "5")?;
    let before = peak_kib();
    let value = work()?;
    println!("{name:<32}{:>6.1} MiB", (peak_kib() - before) / 1024.0);
    Ok(value)
}

fn peak_kib() -> f64 {
    Process::own().figure("VmHWM") as f64
}
