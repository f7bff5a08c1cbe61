//! The route table. The router, its guards and the OpenAPI document are all made from it.

mod checkpoints;
mod commands;
mod daemon;
mod events;
mod evidence;
mod files;
mod git;
mod hosts;
mod objects;
mod ports;
mod runs;
mod sandboxes;
mod services;
mod table;
mod tasks;
mod templates;
mod tenancy;
mod usage;
mod volumes;

use hotcell_api::Code;
use hotcell_api::Scope::{Admin, Read, Run};
use hotcell_records::Paging;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

pub use self::table::Table;
use crate::ApiError;
use crate::access::Access;
use crate::access::NeedsTrust::{Any, Requested, Tenant, Work};

type Reply<T> = Result<axum::Json<T>, ApiError>;

impl Table {
    pub fn complete() -> anyhow::Result<Self> {
        let mut table = Self::new()?;
        // The event routes check for themselves who may cancel the work or slow it down.
        table.add(
            Access::new(Read, Any),
            [
                routes!(daemon::get_status),
                routes!(daemon::get_health),
                routes!(daemon::get_readiness),
                routes!(daemon::get_openapi),
                routes!(templates::list_templates),
                routes!(templates::get_template),
                routes!(objects::find_missing_objects),
                routes!(objects::download_blobs),
                routes!(objects::get_blob),
                routes!(objects::get_tree_changes),
                routes!(objects::get_tree_patch),
                routes!(objects::get_tree_stat),
                routes!(tasks::list_tasks),
                routes!(tasks::get_latency),
                routes!(tasks::get_task),
                routes!(tasks::follow_task),
                routes!(tasks::get_task_log),
                routes!(evidence::get_task_ledger),
                routes!(evidence::get_sandbox_ledger),
                routes!(evidence::get_build_ledger),
                routes!(evidence::search_ledgers),
                routes!(evidence::get_receipt),
                routes!(evidence::get_report),
                routes!(evidence::get_task_findings),
                routes!(evidence::get_sandbox_findings),
                routes!(evidence::get_sandbox_receipt),
                routes!(evidence::get_sandbox_report),
                routes!(evidence::list_receipt_keys),
                routes!(sandboxes::list_sandboxes),
                routes!(sandboxes::get_sandbox),
                routes!(sandboxes::list_diffs),
                routes!(sandboxes::get_diff),
                routes!(commands::list_commands),
                routes!(commands::get_command),
                routes!(commands::follow_command),
                routes!(commands::get_command_log),
                routes!(services::list_services),
                routes!(services::get_service),
                routes!(services::get_service_logs),
                routes!(templates::list_builds),
                routes!(volumes::list_volumes),
                routes!(volumes::get_volume),
                routes!(usage::get_usage),
                routes!(events::list_events),
                routes!(tenancy::list_tenants),
                routes!(tenancy::get_tenant),
            ],
        );
        // Reading a file needs the sandbox's trust: it wakes the sandbox, and can reveal data
        // derived from its secrets.
        table.add(
            Access::new(Read, Work),
            [
                routes!(files::read_file),
                routes!(files::stat_file),
                routes!(files::list_files),
                routes!(files::watch_files),
            ],
        );
        table.add(
            Access::new(Run, Any),
            [routes!(objects::upload_objects), routes!(git::import_archive)],
        );
        table.add(
            Access::new(Run, Requested),
            [
                routes!(tasks::submit_task),
                routes!(tasks::route_task),
                routes!(sandboxes::create_sandbox),
                routes!(git::import_repository),
                routes!(volumes::create_volume),
                routes!(volumes::remove_volume),
            ],
        );
        table.add(
            Access::new(Run, Work),
            [
                routes!(tasks::cancel_task),
                routes!(tasks::send_task_input),
                routes!(tasks::signal_task),
                routes!(tasks::resize_task),
                routes!(evidence::replay_task),
                routes!(evidence::collect_artifacts),
                routes!(sandboxes::set_network),
                routes!(sandboxes::update_sandbox, sandboxes::remove_sandbox),
                routes!(sandboxes::stop_sandbox),
                routes!(sandboxes::reset_sandbox),
                routes!(sandboxes::take_diff),
                routes!(sandboxes::publish_caches),
                routes!(git::sync_sandbox),
                routes!(git::bundle_task),
                routes!(git::bundle_diff),
                routes!(commands::start_command),
                routes!(commands::send_command_input),
                routes!(commands::signal_command),
                routes!(commands::resize_command),
                routes!(files::write_file, files::remove_file),
                routes!(files::make_directory),
                routes!(files::make_symlink),
                routes!(files::move_file),
                routes!(checkpoints::pause_sandbox),
                routes!(checkpoints::resume_sandbox),
                routes!(checkpoints::fork_sandbox),
                routes!(checkpoints::take_checkpoint, checkpoints::remove_checkpoint),
                routes!(checkpoints::roll_back),
                routes!(ports::expose_port, ports::close_port),
                routes!(ports::connect_to_port),
            ],
        );
        table.add(
            Access::new(Admin, Any),
            [
                routes!(tenancy::list_keys),
                routes!(tenancy::list_audit_entries),
                routes!(events::list_webhooks),
                routes!(events::get_webhook),
                routes!(daemon::check_store),
            ],
        );
        table.add(Access::new(Admin, Work), [routes!(tasks::delete_task)]);
        table.add(
            Access::new(Admin, Requested),
            [
                routes!(tenancy::create_key),
                routes!(tenancy::revoke_key),
                routes!(services::deploy_service, services::remove_service),
                routes!(services::roll_back_service),
            ],
        );
        // A build fills the tenant's cache of steps, which later builds use.
        table.add(
            Access::new(Admin, Tenant),
            [
                routes!(templates::build_template),
                routes!(templates::save_template),
                routes!(templates::name_template, templates::remove_template),
                routes!(templates::sign_template),
                routes!(daemon::collect_garbage),
                routes!(events::create_webhook),
                routes!(events::remove_webhook),
            ],
        );
        table.add(
            Access::new(Read, Any).of_host(),
            [routes!(daemon::get_metrics), routes!(hosts::list_hosts)],
        );
        table.add(Access::new(Admin, Any).of_host(), [routes!(daemon::measure_pools)]);
        table.add(Access::new(Admin, Requested).of_host(), [routes!(daemon::time_command)]);
        table.add(
            Access::new(Admin, Tenant).of_host(),
            [
                routes!(tenancy::set_tenant, tenancy::delete_tenant),
                routes!(daemon::shut_down),
                routes!(hosts::drain_host),
                routes!(hosts::expel_host),
                routes!(hosts::rotate_key),
            ],
        );
        table.described()
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Page {
    /// The most items in a page, by default 100. A page may be shorter, and still not be the last.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

impl Page {
    fn paging(&self) -> hotcell_api::Result<Paging> {
        Paging::new(self.cursor.as_deref(), self.limit)
    }
}

/// A query's pairs, for the parameters that may be given more than once.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Repeated(Vec<(String, String)>);

impl Repeated {
    fn all(&self, wanted: &str) -> hotcell_api::Result<Vec<String>> {
        const MAX_VALUES: usize = 64;
        let values =
            Vec::from_iter(self.0.iter().filter(|(name, _)| name == wanted).map(|it| it.1.clone()));
        let too_many =
            || Code::InvalidRequest.because(format!("{wanted}: give at most {MAX_VALUES}"));
        (values.len() <= MAX_VALUES).then_some(values).ok_or_else(too_many)
    }
}
