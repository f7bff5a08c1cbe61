//! Finds what the sources of a `COPY` name, and writes it to an archive.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use hotcell_protocol::build::Selection;
use hotcell_protocol::limits::MAX_DEPTH;
use hotcell_tar::{Attributes, NewEntry, Writer};

use crate::{Patterns, TOP, at, matches};

/// As in Linux.
const MAX_FOLLOWED_SYMLINKS: usize = 40;

/// A directory to copy from. No path and no symlink leads out of it.
pub struct Source {
    pub root: PathBuf,
    pub ignored: Patterns,
    /// If false, files are root's and have no time, so the same content gives the same archive.
    pub keeps_attributes: bool,
}

/// A file or a directory that a `COPY` names.
pub struct Match {
    /// The path as it was named, below the root.
    pub named: PathBuf,
    /// The same path with its symlinks resolved.
    pub resolved: PathBuf,
    /// What `--parents` leaves out: the part of the pattern before `/./`.
    pivot: usize,
}

impl Source {
    /// Finds what `patterns` name. A pattern with a wildcard need not match anything.
    pub fn find(&self, patterns: &[String]) -> io::Result<Vec<Match>> {
        let mut found = Vec::new();
        for pattern in patterns {
            let pivot = pattern
                .split_once("/./")
                .map_or(Ok(0), |(top, _)| normalise(top.as_ref()).map(|top| top.iter().count()))?;
            let (mut paths, mut has_wildcard) = (vec![PathBuf::new()], false);
            for name in &normalise(pattern.as_ref()).map_err(at(pattern.as_ref()))? {
                match name.to_str().filter(|name| name.contains(['*', '?', '['])) {
                    Some(name) => (paths, has_wildcard) = (self.expand(&paths, name)?, true),
                    None => paths.iter_mut().for_each(|path| path.push(name)),
                }
            }
            for named in paths {
                match self.resolve_visible(&named) {
                    Ok(resolved) => found.push(Match { named, resolved, pivot }),
                    Err(error) if has_wildcard && error.kind() == ErrorKind::NotFound => {}
                    Err(error) => return Err(at(&named)(error)),
                }
            }
        }
        Ok(found)
    }

    /// Writes `found`, with the options of `selection`.
    pub fn pack(
        &self,
        found: &[Match],
        selection: &Selection,
        target: impl Write,
    ) -> io::Result<()> {
        let excluded = Patterns::new(selection.exclude.iter().map(String::as_str));
        let archive = Writer::new(target);
        let mut packer = Packer { source: self, excluded, archive, parents: Vec::new() };
        if selection.parents {
            packer.archive.append(TOP, NewEntry::Directory, &Attributes::with_mode(0o755))?;
        }
        for Match { named, resolved, pivot } in found {
            let name = PathBuf::from(named.file_name().unwrap_or_default());
            let is_directory = self.root.join(resolved).is_dir();
            let relative = if is_directory { PathBuf::new() } else { name };
            let packed_as = match selection.parents {
                true => named.iter().skip(*pivot).collect(),
                false => relative.clone(),
            };
            packer.add(resolved, &relative, &packed_as)?;
        }
        packer.archive.finish()
    }

    /// Lists the entries of `directories` whose names match `pattern`. `**` matches any number of
    /// directories.
    fn expand(&self, directories: &[PathBuf], pattern: &str) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for directory in directories {
            let Ok(real) = self.resolve_visible(directory) else { continue };
            let real = self.root.join(real);
            let names = if real.is_dir() { sorted_names(&real)? } else { Vec::new() };
            if pattern == "**" {
                let is_directory = |name: &OsString| {
                    fs::symlink_metadata(real.join(name)).is_ok_and(|found| found.is_dir())
                };
                let below = names.into_iter().filter(is_directory).map(|it| directory.join(it));
                paths.push(directory.clone());
                paths.extend(self.expand(&below.collect::<Vec<_>>(), pattern)?);
            } else {
                let names = names.into_iter().filter(|it| matches(pattern, it.as_bytes(), true));
                paths.extend(names.map(|name| directory.join(name)));
            }
        }
        Ok(paths)
    }

    fn resolve_visible(&self, path: &Path) -> io::Result<PathBuf> {
        let resolved = self.resolve(path)?;
        let may_show = |path: &Path| {
            !self.ignored.excludes(path)
                || (self.root.join(&resolved).is_dir() && self.ignored.may_include_below(path))
        };
        match may_show(path) && may_show(&resolved) {
            true => Ok(resolved),
            false => Err(io::Error::new(ErrorKind::NotFound, ".dockerignore excludes it")),
        }
    }

    /// Follows symlinks as a process would whose root is this directory.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut pending, mut resolved, mut followed) = (reversed(path), PathBuf::new(), 0);
        while let Some(name) = pending.pop() {
            match name.as_bytes() {
                b"/" => resolved.clear(),
                b"." => {}
                b".." => drop(resolved.pop()),
                _ => {
                    let place = self.root.join(&resolved).join(&name);
                    let found =
                        fs::symlink_metadata(&place).map_err(|error| match error.kind() {
                            ErrorKind::NotFound | ErrorKind::NotADirectory => {
                                io::Error::new(ErrorKind::NotFound, "there is no such file to copy")
                            }
                            _ => error,
                        })?;
                    if !found.is_symlink() {
                        resolved.push(name);
                    } else if followed < MAX_FOLLOWED_SYMLINKS {
                        followed += 1;
                        pending.extend(reversed(&fs::read_link(place)?));
                    } else {
                        return Err(rustix::io::Errno::LOOP.into());
                    }
                }
            }
        }
        Ok(resolved)
    }
}

struct Packer<'a, W: Write> {
    source: &'a Source,
    excluded: Patterns,
    archive: Writer<W>,
    /// Excluded directories, which are written only if something in them is included.
    parents: Vec<(PathBuf, PathBuf, Metadata)>,
}

impl<W: Write> Packer<'_, W> {
    /// `path` is below the root, and `relative` below what the `COPY` names.
    fn add(&mut self, path: &Path, relative: &Path, packed_as: &Path) -> io::Result<()> {
        let place = self.source.root.join(path);
        let filters = [(&self.source.ignored, path), (&self.excluded, relative)];
        let is_included = !filters.iter().any(|(filter, path)| filter.excludes(path));
        if filters.iter().any(|(it, path)| it.excludes(path) && !it.may_include_below(path)) {
            return Ok(());
        } else if relative.iter().count() > MAX_DEPTH {
            return Err(at(path)(io::Error::other("its directories are nested too deeply")));
        }
        let metadata = fs::symlink_metadata(&place).map_err(at(path))?;
        let (is_directory, depth) = (metadata.is_dir(), self.parents.len());
        self.parents.push((place.clone(), packed_as.into(), metadata));
        if is_included {
            self.write_parents().map_err(at(path))?;
        }
        if is_directory {
            for name in sorted_names(&place).map_err(at(path))? {
                self.add(&path.join(&name), &relative.join(&name), &packed_as.join(&name))?;
            }
        }
        self.parents.truncate(depth);
        Ok(())
    }

    fn write_parents(&mut self) -> io::Result<()> {
        for (place, packed_as, metadata) in std::mem::take(&mut self.parents) {
            let attributes = match self.source.keeps_attributes {
                true => Attributes::of(&place, &metadata),
                false => Attributes::with_mode((metadata.mode() & 0o7777) as u16),
            };
            let name = Some(packed_as.as_os_str().as_bytes()).filter(|name| !name.is_empty());
            self.archive.append_from((&place, &metadata), name.unwrap_or(TOP), &attributes)?;
        }
        Ok(())
    }
}

fn sorted_names(directory: &Path) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// Makes a path relative to the root, without `.` and `..`.
pub(crate) fn normalise(path: &Path) -> io::Result<PathBuf> {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir if !normal.pop() => {
                return Err(io::Error::other("it is outside the build's context"));
            }
            _ => {}
        }
    }
    Ok(normal)
}
