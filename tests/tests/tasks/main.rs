//! What tasks, sandboxes and tenants do, on one shared daemon.

mod api;
mod artifacts;
mod bad_input;
mod commands;
mod diffs;
mod drives;
mod guest_failures;
mod ignored;
mod inputs;
mod isolation;
mod random_edits;
mod results;
mod routes;
mod sandbox_files;
mod sandboxes;
mod streams;
mod tenants;

fn daemon() -> &'static hotcell_e2e::Instance {
    hotcell_e2e::Instance::shared()
}
