//! Makes TLS clients trust the authority with which the proxy signs for brokered hosts.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hotcell_protocol::BROKER_FILES;

use crate::clock::CLOCK_TICK;
use crate::workspace;

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const BUNDLE_VARIABLES: [&str; 6] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
];
const GLOBAL_NPMRCS: [&str; 4] =
    ["/root/.npmrc", "/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"];
/// The line before the authority in a system bundle.
const MARKER: &str = "\n# The authority of Hotcell's brokers\n";
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";
const MAX_FILE_BYTES: u64 = 4 << 20;

/// Adds `authority` to the system's bundles, and returns the variables for clients that have their
/// own list.
pub fn install(authority: &str) -> io::Result<Vec<(String, String)>> {
    let system = SYSTEM_BUNDLES.into_iter().find_map(|path| read(path.as_ref()));
    let system = without_authority(&system.unwrap_or_default());
    set_in_system_bundles(&format!("{MARKER}{}\n", authority.trim_end()))?;
    let write = |name: &str, content: &[u8]| {
        let path = format!("{BROKER_FILES}{name}");
        fs::write(&path, content).map(|()| path)
    };
    let all = format!("{authority}\n{system}");
    let (bundle, java) =
        (write("bundle.pem", all.as_bytes())?, write("bundle.jks", &key_store(&all))?);
    let mut variables = Vec::from(BUNDLE_VARIABLES.map(|name| (name, bundle.clone())));
    variables.push(("NODE_EXTRA_CA_CERTS", write("authority.pem", authority.as_bytes())?));
    variables.push(("JAVA_TOOL_OPTIONS", format!("-Djavax.net.ssl.trustStore={java}")));
    // With a `cafile`, npm trusts nothing else. This variable overrides the setting, and Node.js's
    // own list with it, so it is not set in an image that has only that list.
    let of_npm = npm_certificates();
    if !system.is_empty() || !of_npm.is_empty() {
        variables.push(("npm_config_cafile", write("npm.pem", (all + &of_npm).as_bytes())?));
    }
    // The ledger must not take these writes for a command's.
    std::thread::sleep(CLOCK_TICK);
    Ok(variables.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

/// Removes an earlier guest's authority, which a build or a saved sandbox has left in the image.
pub fn remove_stale() -> io::Result<()> {
    set_in_system_bundles("")
}

fn set_in_system_bundles(entry: &str) -> io::Result<()> {
    SYSTEM_BUNDLES.into_iter().try_for_each(|path| {
        let Some(old) = read(path.as_ref()) else { return Ok(()) };
        let new = without_authority(&old) + entry;
        if new == old {
            return Ok(());
        }
        fs::write(path, new)?;
        // gVisor delays writes, and a late one would look like a command's.
        fs::File::open(path)?.sync_all()
    })
}

fn without_authority(bundle: &str) -> String {
    let Some((before, rest)) = bundle.split_once(MARKER) else { return bundle.into() };
    let after = rest.split_once(END).map_or("", |(_, after)| after);
    format!("{before}{}", after.strip_prefix('\n').unwrap_or(after))
}

/// Reads a text file, but never a FIFO or a huge file.
fn read(path: &Path) -> Option<String> {
    fs::metadata(path).ok().filter(|file| file.is_file() && file.len() <= MAX_FILE_BYTES)?;
    fs::read_to_string(path).ok()
}

fn certificates(pem: &str) -> impl Iterator<Item = &str> {
    pem.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0))
}

/// The certificates of each `cafile` that an `.npmrc` names.
fn npm_certificates() -> String {
    let homes = fs::read_dir("/home").into_iter().flatten().flatten().map(|home| home.path());
    let own = homes.chain([workspace::directory().into()]).map(|it| it.join(".npmrc"));
    let settings: Vec<_> =
        own.chain(GLOBAL_NPMRCS.map(PathBuf::from)).flat_map(|it| read(&it)).collect();
    let files = settings.iter().flat_map(|text| text.lines()).filter_map(|line| {
        let (_, path) = line.split_once('=').filter(|(key, _)| key.trim() == "cafile")?;
        read(&Path::new(workspace::directory()).join(path.trim().trim_matches(['"', '\''])))
    });
    let pem: String = files.collect();
    certificates(&pem).map(|body| format!("\n{BEGIN}{body}{END}\n")).collect()
}

/// Writes certificates in Java's JKS format. It ends without the checksum, which Java reads only if
/// it is given a password.
fn key_store(pem: &str) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: [u8; 4] = [0, 0, 0, 2];
    const CREATION_TIME: [u8; 8] = [0; 8];
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let decode = |body: &str| BASE64_STANDARD.decode(String::from_iter(body.split_whitespace()));
    let decoded: Vec<_> = certificates(pem).flat_map(decode).collect();
    let mut store = [&MAGIC_AND_VERSION[..], &(decoded.len() as u32).to_be_bytes()].concat();
    for (alias, der) in decoded.iter().enumerate() {
        let (alias, length) = (text(&alias.to_string()), (der.len() as u32).to_be_bytes());
        store.extend(
            [&TRUSTED_CERTIFICATE[..], &alias, &CREATION_TIME, &text("X.509"), &length, der]
                .concat(),
        );
    }
    store
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_is_as_before_once_the_authority_is_removed() {
        let (system, added) = (format!("{BEGIN}\nAAAA\n{END}"), format!("{BEGIN}\nCCCC\n{END}\n"));
        let entry = format!("{MARKER}{BEGIN}\nBBBB\n{END}\n");
        assert_eq!(without_authority(&format!("{system}{entry}{added}")), system.clone() + &added);
        assert_eq!(without_authority(&system), system);
    }
}
