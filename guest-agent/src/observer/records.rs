//! Assembles the audit records of one system call into a report.

use std::collections::BTreeMap;

use hotcell_protocol::report::{MAX_ARGUMENTS, MAX_TEXT_BYTES, Observation, Report};

use super::audit::{MOUNT_CALLS, STATUS};

const SYSCALL: u16 = 1300;
const PATH: u16 = 1302;
const SOCKET_ADDRESS: u16 = 1306;
const DIRECTORY: u16 = 1307;
const EXECVE: u16 = 1309;
const END: u16 = 1320;
/// Limits the calls that await their last record. They pile up only if records are lost.
const MAX_UNFINISHED: usize = 256;

#[derive(Default)]
pub struct Assembler {
    calls: BTreeMap<u64, Call>,
    lost: u32,
}

#[derive(Default)]
struct Call {
    /// The fields of the call's `SYSCALL` record.
    summary: String,
    argv: Vec<Vec<u8>>,
    is_cut: bool,
    directory: Vec<u8>,
    path: Vec<u8>,
    address: Vec<u8>,
}

impl Assembler {
    pub fn add(&mut self, kind: u16, record: &[u8]) -> Option<Report> {
        if kind == STATUS {
            let lost = u32::from_ne_bytes(*record.get(24..)?.first_chunk()?);
            let count = lost.saturating_sub(std::mem::replace(&mut self.lost, lost)).into();
            return (count > 0)
                .then(|| super::report(None, Observation::Lost { of_files: false, count }));
        }
        let (stamp, fields) =
            str::from_utf8(record).ok()?.strip_prefix("audit(")?.split_once("):")?;
        let (time, serial) = stamp.split_once(':')?;
        let serial = serial.parse().ok()?;
        if kind == SYSCALL {
            if self.calls.len() >= MAX_UNFINISHED {
                self.calls.pop_first();
            }
            self.calls.insert(serial, Call { summary: fields.into(), ..Call::default() });
        }
        let call = self.calls.get_mut(&serial)?;
        match kind {
            EXECVE => call.add_arguments(fields),
            SOCKET_ADDRESS => call.address = decode(field(fields, "saddr")?)?,
            DIRECTORY => call.directory = decode(field(fields, "cwd")?)?,
            // A call can have several paths. A mount's target is the first, and a denied name is
            // the last.
            PATH if call.path.is_empty() || call.field("key") != Some("\"mount\"") => {
                call.path = decode(field(fields, "name")?)?;
            }
            END => {
                return self
                    .calls
                    .remove(&serial)?
                    .into_report(time.replace('.', "").parse().ok()?);
            }
            _ => {}
        }
        None
    }
}

impl Call {
    fn field(&self, name: &str) -> Option<&str> {
        field(&self.summary, name)
    }

    /// Parses arguments, which are `a0=VALUE` or, if long, `a0_len=N a0[0]=PIECE a0[1]=PIECE`.
    fn add_arguments(&mut self, fields: &str) {
        for (name, value) in
            pairs(fields).filter(|(name, _)| *name != "argc" && !name.ends_with("_len"))
        {
            let bytes_left = MAX_TEXT_BYTES.saturating_sub(self.argv.iter().map(Vec::len).sum());
            let is_new = !name.contains('[') || name.ends_with("[0]");
            self.is_cut |= is_new && self.argv.len() == MAX_ARGUMENTS;
            if self.is_cut {
                return;
            }
            self.argv.extend(is_new.then(Vec::new));
            let value = decode(value).unwrap_or_default();
            self.is_cut = value.len() > bytes_left;
            self.argv
                .last_mut()
                .into_iter()
                .for_each(|last| last.extend(value.iter().take(bytes_left)));
        }
    }

    fn into_report(self, unix_ms: u64) -> Option<Report> {
        let number = |name| self.field(name)?.parse::<u32>().ok();
        let errno =
            self.field("exit")?.strip_prefix('-').and_then(|errno| errno.parse().ok()).unwrap_or(0);
        let program = self.field("exe").and_then(decode).map(truncated);
        let observation = match self.field("key")? {
            "\"exec\"" => Observation::Exec {
                parent: number("ppid")?,
                uid: number("euid")?,
                argv: self.argv.clone(),
                is_cut: self.is_cut,
            },
            "\"mount\"" => {
                let (called, is_64_bit) = (number("syscall")?, self.field("arch")? == "c000003e");
                let call = MOUNT_CALLS
                    .iter()
                    .find(|call| called == if is_64_bit { call.1 } else { call.2 })?
                    .0
                    .into();
                Observation::MountCall { call, path: self.absolute_path(), errno }
            }
            "\"connect\"" => match self.address[..] {
                // A `struct sockaddr_in`, for an address that is not the guest's own.
                [2, 0, high, low, network, ..] if ![0, 127].contains(&network) => {
                    Observation::Dialed { port: u16::from_be_bytes([high, low]) }
                }
                _ => return None,
            },
            _ => Observation::Refused {
                path: self.absolute_path(),
                is_read_only: i32::from(errno) == libc::EROFS,
            },
        };
        Some(Report { number: 0, unix_ms, pid: number("pid"), program, observation })
    }

    /// Joins a relative path to the working directory. A path that is relative to a descriptor is
    /// left as it is.
    fn absolute_path(&self) -> Vec<u8> {
        let is_relative_to_fd = self.field("a0").is_some_and(|first| first.len() <= 4);
        match self.path.first() {
            Some(first) if *first != b'/' && !is_relative_to_fd => truncated(
                [self.directory.strip_suffix(b"/").unwrap_or(&self.directory), b"/", &self.path]
                    .concat(),
            ),
            _ => truncated(self.path.clone()),
        }
    }
}

pub fn truncated(mut text: Vec<u8>) -> Vec<u8> {
    text.truncate(MAX_TEXT_BYTES);
    text
}

fn pairs(fields: &str) -> impl Iterator<Item = (&str, &str)> {
    fields.split([' ', '\0']).filter_map(|pair| pair.split_once('='))
}

fn field<'a>(fields: &'a str, wanted: &str) -> Option<&'a str> {
    pairs(fields).find(|(name, _)| *name == wanted).map(|(_, value)| value)
}

/// Decodes a field's value. The kernel quotes plain text, and writes anything else in hex.
fn decode(value: &str) -> Option<Vec<u8>> {
    if let Some(quoted) = value.strip_prefix('"') {
        return quoted.strip_suffix('"').map(Vec::from);
    }
    value
        .as_bytes()
        .chunks(2)
        .map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXEC: [(u16, &str); 4] = [
        (
            SYSCALL,
            r#"audit(12.345:7): arch=c000003e syscall=59 success=yes exit=0 a0=55 ppid=4 pid=5 euid=1000 exe="/bin/x" key="exec""#,
        ),
        (
            EXECVE,
            r#"audit(12.345:7): argc=4 a0="pid=1" a1=61206B65793D78 a2="" a3_len=8 a3[0]=6162"#,
        ),
        (EXECVE, "audit(12.345:7):  a3[1]=6364"),
        (END, "audit(12.345:7): "),
    ];

    #[test]
    fn arguments_come_out_exactly_and_cannot_pose_as_fields() {
        let mut assembler = Assembler::default();
        let reports: Vec<_> =
            EXEC.iter().filter_map(|(kind, text)| assembler.add(*kind, text.as_bytes())).collect();
        let argv = ["pid=1", "a key=x", "", "abcd"].map(Vec::from).to_vec();
        let observation = Observation::Exec { parent: 4, uid: 1000, argv, is_cut: false };
        assert_eq!(
            reports,
            [Report {
                number: 0,
                unix_ms: 12_345,
                pid: Some(5),
                program: Some("/bin/x".into()),
                observation
            }]
        );
    }

    #[test]
    fn no_mutation_of_a_record_gives_more_than_one_report() {
        for (damaged, (_, text)) in EXEC.iter().enumerate() {
            for (place, byte) in
                (0..text.len()).flat_map(|place| b"\0\xff \"=[(:.-9".map(|byte| (place, byte)))
            {
                let mut assembler = Assembler::default();
                let reports = EXEC.iter().enumerate().filter_map(|(index, (kind, text))| {
                    let mut bytes = text.as_bytes().to_vec();
                    bytes
                        .iter_mut()
                        .skip(place)
                        .take((index == damaged).into())
                        .for_each(|it| *it = byte);
                    assembler.add(*kind, &bytes)
                });
                assert!(reports.count() <= 1);
            }
        }
    }
}
