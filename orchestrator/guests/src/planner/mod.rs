//! Checks what a client asks for, fills in the defaults, and chooses the profile.

mod helper;
mod image_trees;
mod policy;
mod routing;
mod scan;
mod volumes;

use std::sync::Arc;

use hotcell_api::{
    Code, DEFAULT_TEMPLATE, DOCKER_TEMPLATE, Error, OPTIONAL_TEMPLATES, Origin, Profile, Result,
    Routing, Rule, SandboxSpec, TemplateSettings,
};
use hotcell_home::config::{Config, MIN_DISK, drive_bytes};
use hotcell_protocol::ExportOptions;
use hotcell_records::Records;
use hotcell_store::Node;
use hotcell_sync::KeyedMutex;
use hotcell_tenant::Tenant;

pub use self::helper::HelperJob;
use self::image_trees::ImageTrees;
use self::scan::Scans;
use crate::admission::Admission;
use crate::command::{check_size, may_be_root};
use crate::containment::Containment;
use crate::guest::Guests;
use crate::plan::Plan;
use crate::pool::Pools;
use crate::profiles::AvailableProfiles;
use crate::resources::HostResources;
use crate::template::{Catalog, OptionalTemplates, check_guest_size, check_workspace_path};

const MAX_IGNORE_RULE_BYTES: usize = 1 << 20;

/// Turns requests into plans.
pub struct Planner {
    config: Arc<Config>,
    records: Records,
    profiles: Arc<AvailableProfiles>,
    catalog: Arc<Catalog>,
    admission: Arc<Admission>,
    pools: Arc<Pools>,
    guests: Arc<Guests>,
    scans: Scans,
    image_trees: ImageTrees,
    optional: OptionalTemplates,
    /// Held, by the id of a tenant, while a helper runs that its quota has no room for.
    beyond_quota: KeyedMutex,
}

impl Planner {
    pub(crate) fn new(
        host: &HostResources,
        catalog: &Arc<Catalog>,
        pools: &Arc<Pools>,
        guests: &Arc<Guests>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            records: host.records.clone(),
            profiles: host.profiles.clone(),
            catalog: catalog.clone(),
            admission: host.admission.clone(),
            pools: pools.clone(),
            guests: guests.clone(),
            optional: OptionalTemplates::new(host),
            scans: Scans::default(),
            beyond_quota: KeyedMutex::default(),
            image_trees: ImageTrees::default(),
        })
    }

    /// Validates `spec` and chooses its profile. `user` is the command's user, if it names one.
    pub async fn plan(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        spec: &SandboxSpec,
        user: Option<&str>,
    ) -> Result<Plan> {
        self.make_template_on_first_use(tenant, spec.template.as_deref().unwrap_or_default())
            .await?;
        let mut plan = self.unrouted(tenant, spec)?;
        self.find_volumes(tenant, &mut plan).await?;
        match (spec.base, &plan.settings.workspace) {
            (None, Some(_)) => plan = self.start_from_image(tenant, plan).await?,
            // With nothing in the workspace, commands start where the image says.
            (None, None) => plan.settings.directory = plan.settings.own_directory(),
            (Some(_), _) => {}
        }
        let TemplateSettings { user: own, start, ready, on_claim, .. } = &plan.settings;
        let has_commands = start.is_some() || ready.is_some() || on_claim.is_some();
        let root =
            may_be_root(user.or(own.as_deref())) || (has_commands && may_be_root(own.as_deref()));
        Ok(Plan { routing: self.route(tenant, &plan, spec.profile, root).await?, ..plan })
    }

    /// Makes an optional built-in template if `name` means one that this host lacks. That takes
    /// minutes, and goes on if the caller leaves.
    pub async fn make_template_on_first_use(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        name: &str,
    ) -> Result<()> {
        let Some(name) = OPTIONAL_TEMPLATES.into_iter().find(|optional| *optional == name) else {
            return Ok(());
        };
        if self.catalog.find_template(tenant, name).is_ok() {
            return Ok(());
        }
        if name == DOCKER_TEMPLATE
            && let Err(lack) = self.profiles.require(Profile::Microvm)
        {
            return Err(lack
                .code
                .because(format!("{}; but {lack}", routing::DOCKER_NEEDS_A_MICROVM)));
        }
        let planner = self.clone();
        let made = tokio::spawn(async move {
            let template = planner.optional.make(name).await?;
            planner.pools.resize_pool(&planner.catalog.insert(template.into()));
            Ok(())
        });
        made.await.map_err(|_| Error::stopping())?
    }

    /// Validates `spec`, but chooses no profile.
    pub fn unrouted(&self, tenant: &Tenant, spec: &SandboxSpec) -> Result<Plan> {
        let limits = &self.config.tasks;
        let disk_bytes = spec.disk_bytes.unwrap_or(limits.disk.0);
        if !(MIN_DISK.0..=limits.max_disk.0).contains(&disk_bytes) {
            return Err(Code::LimitExceeded.because(format!(
                "the disk must be from {MIN_DISK} to {} (tasks.max_disk), not {disk_bytes} bytes",
                limits.max_disk
            )));
        }
        let rules = &spec.ignore_rules;
        let texts = rules.files.iter().flat_map(|file| [&file.directory, &file.patterns]);
        check_size("ignore_rules", texts.chain([&rules.subdirectory]), MAX_IGNORE_RULE_BYTES)?;
        check_guest_size(spec.vcpus, spec.memory_mib)?;
        spec.revision.iter().try_for_each(|revision| revision.check())?;
        let name = spec.template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
        let template = self.catalog.find_template(tenant, name)?;
        self.catalog.require_trust(&template)?;
        let mut settings = template.manifest.settings.clone();
        let workspace = spec.workspace.as_deref().or(settings.workspace.as_deref());
        settings.workspace = workspace.map(check_workspace_path).transpose()?;
        Ok(Plan {
            containment: Containment::new(&self.config, tenant, spec, settings.workspace())?,
            routing: Routing::default(),
            env: Default::default(),
            template: if template.is_built_in() { template.title() } else { name.into() },
            template_digest: Some(template.digest),
            own_template: (!template.is_built_in()).then_some(template.digest),
            settings,
            vcpus: spec.vcpus,
            memory_mib: spec.memory_mib,
            start: spec.start,
            base: spec.base.unwrap_or_else(Node::empty_digest),
            git_dir: spec.git_dir,
            agent_is_current: true,
            disk_bytes: drive_bytes(disk_bytes),
            read_only: spec.read_only,
            origin: Origin::from(&spec.origin.parse()?),
            revision: spec.revision.clone(),
            export: ExportOptions {
                include_ignored: spec.include_ignored,
                outer_rules: rules.compacted(),
            },
        })
    }

    /// Returns the widest network rules that the tenant's guests may be given.
    pub fn ceiling(&self, tenant: &Tenant) -> Vec<Rule> {
        if self.config.egress.enabled { tenant.ceiling.borrow().clone() } else { Vec::new() }
    }
}
