//! The daemon itself: its jails, pool, restarts and store. Each test has a home of its own.

mod adoption;
mod bench;
mod expected;
mod full_disk;
mod http;
mod jail;
mod pool;
mod restarts;
mod snapshots;
mod starting;
mod systemd;
