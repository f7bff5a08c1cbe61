//! What only microVMs can show of tasks and sandboxes, on one shared daemon.

mod artifacts;
mod commands;
mod drives;
mod guest_failures;
mod isolation;
mod random_edits;
mod sandboxes;
mod streams;

fn daemon() -> &'static hotcell_e2e::Instance {
    hotcell_e2e::Instance::shared()
}
