//! The `hotcell` command: a client of the daemon's API, plus set-up and the daemon itself.

mod arguments;
mod client;
mod commands;
mod emulator;
mod output_file;
mod places;
mod screen;
mod setup;
mod terminal;

use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::arguments::{Arguments, Command, Suite};
use crate::commands::{
    apply, bench, confined, daemon, doctor, events, evidence, hosts, input, maintenance, manual,
    matrix, mcp, policy, report, results, run, sandbox, service, status, template, tenancy, usage,
    vet, volume,
};

/// The exit status when Hotcell itself failed or refused.
const FAILED: u8 = 125;
/// The exit status of a process killed by SIGPIPE, which is what a reader such as `head` expects.
const BROKEN_PIPE: u8 = 141;

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { FAILED } else { 0 });
        }
    };
    ExitCode::from(dispatch(arguments).unwrap_or_else(|error| {
        let io_error = error.downcast_ref::<std::io::Error>();
        if io_error.is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return BROKEN_PIPE;
        }
        terminal::note(format_args!("{error:#}"));
        FAILED
    }))
}

fn dispatch(Arguments { command, json }: Arguments) -> Result<u8> {
    match command {
        Command::Run(options) => run::run(&options, json),
        Command::Vet(options) => vet::run(&options, json),
        Command::Sandbox(command) => sandbox::run(command, json),
        Command::Service(command) => service::run(command, json),
        Command::Mcp(options) => mcp::serve(*options),
        Command::Upload(tree) => input::store(&tree, json),
        Command::Tasks { shown, label } => results::tasks(shown.limit, &label, json),
        Command::Cancel { task } => results::cancel(&task, json),
        Command::Delete { task } => results::delete(&task),
        Command::Key(command) => tenancy::key(command, json),
        Command::Tenant(command) => tenancy::tenant(command, json),
        Command::Host(command) => hosts::run(command, json),
        Command::Audit(shown) => tenancy::audit(shown.limit, json),
        Command::Template(command) => template::run(command, json),
        Command::ServePages { uid } => hotcell_runtime::pager::serve(uid).map(|()| 0),
        Command::Warden => hotcell_runtime::warden::serve().map(|()| 0),
        Command::UnpackLayers => hotcell_guests::unpack_confined().map(|()| 0),
        Command::PullImage => hotcell_guests::pull_confined().map(|()| 0),
        Command::ServeEgress { uid } => hotcell_guests::serve_egress(uid).map(|()| 0),
        Command::ReadArchive { max_bytes } => confined::read_archive(max_bytes).map(|()| 0),
        Command::InflateObjects => confined::inflate_objects().map(|()| 0),
        Command::Ledger(options) => evidence::ledger(&options, json),
        Command::Policy(command) => policy::run(command, json),
        Command::Receipt(options) => evidence::receipt(&options, json),
        Command::Verify(options) => evidence::verify(&options, json),
        Command::Replay { task, secrets } => evidence::replay(&task, &secrets, json),
        Command::Report { task, output } => report::run(&task, output.as_deref(), json),
        Command::Logs { task } => results::logs(&task, json),
        Command::Diff { task, form } => results::diff(&task, None, &form, json),
        Command::Apply(options) => apply::run(&options, json),
        Command::Volume(command) => volume::run(command, json),
        Command::Usage(options) => usage::run(&options, json),
        Command::Events(options) => events::events(options, json),
        Command::Webhook(command) => events::webhook(command, json),
        Command::Checkout { task, directory } => results::checkout(&task, &directory, json),
        Command::Artifacts { task, directory } => {
            results::artifacts(&task, directory.as_deref(), json)
        }
        Command::Setup(options) => setup::run(&options, json),
        Command::Doctor(options) if options.full => commands::trial::run(&options, json),
        Command::Doctor(options) => doctor::run(options.profiles, json),
        Command::Up { emulate, profiles, fleet } => daemon::up(emulate, &profiles, &fleet, json),
        Command::Down(options) => daemon::down(&options),
        Command::Status => status::run(json),
        Command::Serve { listen, for_outer_owner, outer_peer_port, profiles, fleet } => {
            daemon::serve(&profiles, &fleet, listen, (for_outer_owner, outer_peer_port))
        }
        Command::Emulate { share, command } => emulator::run_command(&share, &command),
        Command::Gc { max_age, max_size } => maintenance::gc(max_age, max_size, json),
        Command::Completions { shell } => manual::completions(shell),
        Command::Manual { directory } => manual::write_pages(&directory),
        Command::Fsck => maintenance::fsck(json),
        Command::Bench(options) => match &options.suite {
            Some(Suite::Matrix(options)) => matrix::run(options, json),
            None => bench::run(&options, json),
        },
    }
}
