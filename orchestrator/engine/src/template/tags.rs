//! A name with its tags and builds, which is what E2B calls a template.

use std::collections::BTreeMap;
use std::sync::Arc;

use hotcell_api::{Code, DEFAULT_TAG, Result, check_template_name, split_tag};
use hotcell_guests::{BuildStamp, Size};
use hotcell_store::Digest;
use hotcell_sync::lock;
use hotcell_tenant::{Caller, Tenant};

use super::Templates;

/// How many builds one template remembers, apart from those that have a tag.
const MAX_UNTAGGED_BUILDS: usize = 16;

pub struct TaggedBuild {
    pub stamp: BuildStamp,
    pub template: Digest,
    pub size: Size,
    pub is_built_in: bool,
}

impl Templates {
    /// Returns the builds of each name that has a tag, newest first.
    pub fn tagged_builds(
        &self,
        tenant: &Tenant,
        only: Option<&str>,
    ) -> BTreeMap<String, Vec<TaggedBuild>> {
        let mut all = BTreeMap::<String, Vec<TaggedBuild>>::new();
        for template in [self.catalog.of(&tenant.id), self.catalog.of("")].concat() {
            let (size, is_built_in) =
                (self.catalog.size_of(&template, None, None), template.is_built_in());
            let record = lock(&template.record);
            let names = record.names.keys().map(|name| split_tag(name).0);
            let names = std::collections::BTreeSet::from_iter(
                names.chain(record.builds.iter().map(|it| &*it.name)),
            );
            for name in names.into_iter().filter(|name| only.is_none_or(|only| only == *name)) {
                let builds = all.entry(name.into()).or_default();
                if !(is_built_in && builds.iter().any(|it| !it.stamp.tags.is_empty())) {
                    let describe =
                        |stamp| TaggedBuild { stamp, template: template.digest, size, is_built_in };
                    builds.extend(record.builds_of(name).into_iter().map(describe));
                }
            }
        }
        all.retain(|_, builds| builds.iter().any(|build| !build.stamp.tags.is_empty()));
        all.values_mut().for_each(|it| {
            it.sort_by(|one, other| other.stamp.created_at.cmp(&one.stamp.created_at))
        });
        all
    }

    /// Gives the tags of `stamp` to the build that it names. A new name gets no warm VMs.
    pub async fn tag_build(
        self: &Arc<Self>,
        caller: &Caller,
        template: Digest,
        stamp: BuildStamp,
    ) -> Result<()> {
        let names =
            stamp.tags.iter().map(|tag| full_name(&stamp.name, tag)).collect::<Result<_>>()?;
        let remember = move |builds: &mut Vec<BuildStamp>| {
            let others = builds.iter_mut().filter(|it| it.name == stamp.name);
            others.for_each(|other| other.tags.retain(|tag| !stamp.tags.contains(tag)));
            match builds.iter_mut().find(|it| it.id == stamp.id && it.name == stamp.name) {
                Some(known) => known.tags.extend(stamp.tags),
                None => builds.push(stamp),
            }
            let mut untagged = builds.iter().filter(|it| it.tags.is_empty()).count();
            builds.retain(|it| {
                let is_surplus = it.tags.is_empty() && untagged > MAX_UNTAGGED_BUILDS;
                untagged -= usize::from(is_surplus);
                !is_surplus
            });
        };
        self.give_names(caller, names, template.to_string(), (None, 0), remember).await
    }

    /// Removes those of these tags that `name` has.
    pub async fn remove_tags(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        tags: &[String],
    ) -> Result<()> {
        for tag in tags {
            match self.remove_template(caller, full_name(name, tag)?).await {
                Err(error) if error.code == Code::UnknownTemplate => {}
                removed => removed?,
            }
        }
        Ok(())
    }
}

fn full_name(name: &str, tag: &str) -> Result<String> {
    let full = if tag == DEFAULT_TAG { name.into() } else { format!("{name}:{tag}") };
    check_template_name(&full).map(drop).map(|()| full)
}
