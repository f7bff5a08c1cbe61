//! Puts this crate's services together.

use std::sync::Arc;

use hotcell_tenant::{TenantContext, TenantRegistry};

use crate::drives::DriveProvider;
use crate::guest::Guests;
use crate::planner::Planner;
use crate::pool::Pools;
use crate::resources::HostResources;
use crate::template::Catalog;

pub struct GuestServices {
    pub registry: Arc<TenantRegistry>,
    pub catalog: Arc<Catalog>,
    pub pools: Arc<Pools>,
    pub drives: Arc<DriveProvider>,
    pub planner: Arc<Planner>,
    pub guests: Arc<Guests>,
}

impl GuestServices {
    /// Opens the tenants and their templates, but starts no guest. This call blocks.
    pub fn open(host: &HostResources, context: &TenantContext) -> anyhow::Result<Self> {
        let registry = Arc::new(TenantRegistry::open(context)?);
        let catalog = Catalog::new(host);
        catalog.load(host, &registry)?;
        let pools = Pools::new(host, &registry, &catalog);
        let drives = DriveProvider::new(host, &catalog, &pools)?;
        let guests = Guests::new(host, &pools, &drives);
        let planner = Planner::new(host, &catalog, &pools, &guests);
        Ok(Self { registry, catalog, pools, drives, planner, guests })
    }
}
