//! Debian's Squid with its stock rules, on the loopback of the daemon's host.

use std::fs;
use std::process::{Child, Command};

use super::Internet;
use crate::{Directory, Run, eventually};

pub struct Squid {
    process: Child,
    directory: Directory,
}

/// Only paths are changed. Squid runs as `proxy`, who cannot reach the place where it is unpacked.
const PREPARE: &str = r#"
    root=$(dirname "$(command -v squid)")/../..
    cp -R "$root/usr/share/squid" share
    rm -r share/errors; cp -R "$root/usr/share/squid-langpack" share/errors
    grep -v '^include' "$root/etc/squid/squid.conf" > squid.conf
    cat >> squid.conf <<END
mime_table $PWD/share/mime.conf
icon_directory $PWD/share/icons
error_directory $PWD/share/errors/templates
err_page_stylesheet /dev/null
access_log stdio:$PWD/access.log
cache_log $PWD/cache.log
coredump_dir $PWD
pid_filename none
netdb_filename none
unlinkd_program /bin/true
logfile_daemon /bin/true
pinger_enable off
dns_nameservers 127.0.0.1
visible_hostname squid.test
END
    chown proxy ."#;

impl Internet {
    pub fn start_squid(&self) -> Squid {
        let directory = Directory::empty();
        directory.sh(PREPARE);
        let mut squid = self.host.enter();
        // It keeps shared memory in /dev/shm, under a name that all Squids have.
        let run = r#"mount -t tmpfs tmpfs /dev/shm
            LD_LIBRARY_PATH=$(dirname "$(command -v squid)")/../lib/x86_64-linux-gnu exec squid -N -f "$0""#;
        squid.args(["unshare", "--mount", "sh", "-ec", run, &directory.at("squid.conf")]);
        let mut squid = Squid { process: squid.spawn().unwrap(), directory };
        eventually("Squid listens", || {
            assert!(squid.process.try_wait().unwrap().is_none(), "{}", squid.read("cache.log"));
            let mut probe: Command = self.host.enter();
            (probe.args(["bash", "-c", ": <> /dev/tcp/127.0.0.1/3128"]).run().status == 0)
                .then_some(())
        });
        squid
    }
}

impl Squid {
    pub fn access_log(&self) -> String {
        self.read("access.log")
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.directory.at(name)).unwrap_or_default()
    }
}

impl Drop for Squid {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}
