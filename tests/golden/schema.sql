CREATE TABLE audit ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX audit_of_tenant ON audit (tenant, parent, sequence)
CREATE TABLE builds ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX builds_of_tenant ON builds (tenant, parent, sequence)
CREATE TABLE commands ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX commands_of_tenant ON commands (tenant, parent, sequence)
CREATE TABLE diffs ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX diffs_of_tenant ON diffs (tenant, parent, sequence)
CREATE TABLE events ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX events_of_tenant ON events (tenant, parent, sequence)
CREATE TABLE evidence ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX evidence_of_tenant ON evidence (tenant, parent, sequence)
CREATE INDEX instances ON sandboxes (record ->> '$.instance.service_id', finished, record ->> '$.instance.key_hash', record ->> '$.instance.revision', record ->> '$.state')
CREATE TABLE keys ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX keys_of_tenant ON keys (tenant, parent, sequence)
CREATE INDEX large_events ON events (tenant) WHERE length(record) > 4096
CREATE INDEX large_usage ON usage (tenant) WHERE length(record) > 4096
CREATE TABLE mirror (id INTEGER PRIMARY KEY, revision INTEGER NOT NULL)
CREATE TABLE parcelled ( tenant TEXT NOT NULL, digest BLOB NOT NULL, parcel TEXT NOT NULL, start INTEGER NOT NULL, end INTEGER NOT NULL, PRIMARY KEY (tenant, digest, parcel) ) WITHOUT ROWID
CREATE TABLE roots ( owner TEXT NOT NULL, digest TEXT NOT NULL, tenant TEXT NOT NULL, PRIMARY KEY (owner, digest) ) WITHOUT ROWID
CREATE INDEX roots_by_digest ON roots (tenant, digest)
CREATE TRIGGER roots_of_changed_diffs AFTER UPDATE OF record ON diffs BEGIN INSERT OR IGNORE INTO roots SELECT NEW.id, value, NEW.tenant FROM json_each(json_array(NEW.record ->> '$.base', NEW.record ->> '$.result', NEW.record ->> '$.git_dir', NEW.record ->> '$.git_result', NEW.job ->> '$.plan.base', NEW.job ->> '$.plan.git_dir')) WHERE value NOTNULL; INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.tree', NEW.tenant FROM json_each(COALESCE(NEW.record -> '$.policy.volumes', NEW.job -> '$.plan.containment.policy.volumes')); INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.digest', NEW.tenant FROM json_each(NEW.record, '$.artifacts'); END
CREATE TRIGGER roots_of_changed_sandboxes AFTER UPDATE OF record ON sandboxes BEGIN INSERT OR IGNORE INTO roots SELECT NEW.id, value, NEW.tenant FROM json_each(json_array(NEW.record ->> '$.base', NEW.record ->> '$.result', NEW.record ->> '$.git_dir', NEW.record ->> '$.git_result', NEW.job ->> '$.plan.base', NEW.job ->> '$.plan.git_dir')) WHERE value NOTNULL; INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.tree', NEW.tenant FROM json_each(COALESCE(NEW.record -> '$.policy.volumes', NEW.job -> '$.plan.containment.policy.volumes')); INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.digest', NEW.tenant FROM json_each(NEW.record, '$.artifacts'); END
CREATE TRIGGER roots_of_changed_snapshots AFTER UPDATE OF record ON snapshots BEGIN INSERT OR IGNORE INTO roots SELECT NEW.id, value, NEW.tenant FROM json_each(json_array(NEW.record ->> '$.base', NEW.record ->> '$.result', NEW.record ->> '$.git_dir', NEW.record ->> '$.git_result', NEW.job ->> '$.plan.base', NEW.job ->> '$.plan.git_dir')) WHERE value NOTNULL; INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.tree', NEW.tenant FROM json_each(COALESCE(NEW.record -> '$.policy.volumes', NEW.job -> '$.plan.containment.policy.volumes')); INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.digest', NEW.tenant FROM json_each(NEW.record, '$.artifacts'); END
CREATE TRIGGER roots_of_changed_tasks AFTER UPDATE OF record ON tasks BEGIN INSERT OR IGNORE INTO roots SELECT NEW.id, value, NEW.tenant FROM json_each(json_array(NEW.record ->> '$.base', NEW.record ->> '$.result', NEW.record ->> '$.git_dir', NEW.record ->> '$.git_result', NEW.job ->> '$.plan.base', NEW.job ->> '$.plan.git_dir')) WHERE value NOTNULL; INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.tree', NEW.tenant FROM json_each(COALESCE(NEW.record -> '$.policy.volumes', NEW.job -> '$.plan.containment.policy.volumes')); INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.digest', NEW.tenant FROM json_each(NEW.record, '$.artifacts'); END
CREATE TRIGGER roots_of_deleted_diffs AFTER DELETE ON diffs BEGIN DELETE FROM roots WHERE owner = OLD.id; END
CREATE TRIGGER roots_of_deleted_sandboxes AFTER DELETE ON sandboxes BEGIN DELETE FROM roots WHERE owner = OLD.id; END
CREATE TRIGGER roots_of_deleted_snapshots AFTER DELETE ON snapshots BEGIN DELETE FROM roots WHERE owner = OLD.id; END
CREATE TRIGGER roots_of_deleted_tasks AFTER DELETE ON tasks BEGIN DELETE FROM roots WHERE owner = OLD.id; END
CREATE TRIGGER roots_of_new_diffs AFTER INSERT ON diffs BEGIN INSERT OR IGNORE INTO roots SELECT NEW.id, value, NEW.tenant FROM json_each(json_array(NEW.record ->> '$.base', NEW.record ->> '$.result', NEW.record ->> '$.git_dir', NEW.record ->> '$.git_result', NEW.job ->> '$.plan.base', NEW.job ->> '$.plan.git_dir')) WHERE value NOTNULL; INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.tree', NEW.tenant FROM json_each(COALESCE(NEW.record -> '$.policy.volumes', NEW.job -> '$.plan.containment.policy.volumes')); INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.digest', NEW.tenant FROM json_each(NEW.record, '$.artifacts'); END
CREATE TRIGGER roots_of_new_sandboxes AFTER INSERT ON sandboxes BEGIN INSERT OR IGNORE INTO roots SELECT NEW.id, value, NEW.tenant FROM json_each(json_array(NEW.record ->> '$.base', NEW.record ->> '$.result', NEW.record ->> '$.git_dir', NEW.record ->> '$.git_result', NEW.job ->> '$.plan.base', NEW.job ->> '$.plan.git_dir')) WHERE value NOTNULL; INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.tree', NEW.tenant FROM json_each(COALESCE(NEW.record -> '$.policy.volumes', NEW.job -> '$.plan.containment.policy.volumes')); INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.digest', NEW.tenant FROM json_each(NEW.record, '$.artifacts'); END
CREATE TRIGGER roots_of_new_snapshots AFTER INSERT ON snapshots BEGIN INSERT OR IGNORE INTO roots SELECT NEW.id, value, NEW.tenant FROM json_each(json_array(NEW.record ->> '$.base', NEW.record ->> '$.result', NEW.record ->> '$.git_dir', NEW.record ->> '$.git_result', NEW.job ->> '$.plan.base', NEW.job ->> '$.plan.git_dir')) WHERE value NOTNULL; INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.tree', NEW.tenant FROM json_each(COALESCE(NEW.record -> '$.policy.volumes', NEW.job -> '$.plan.containment.policy.volumes')); INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.digest', NEW.tenant FROM json_each(NEW.record, '$.artifacts'); END
CREATE TRIGGER roots_of_new_tasks AFTER INSERT ON tasks BEGIN INSERT OR IGNORE INTO roots SELECT NEW.id, value, NEW.tenant FROM json_each(json_array(NEW.record ->> '$.base', NEW.record ->> '$.result', NEW.record ->> '$.git_dir', NEW.record ->> '$.git_result', NEW.job ->> '$.plan.base', NEW.job ->> '$.plan.git_dir')) WHERE value NOTNULL; INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.tree', NEW.tenant FROM json_each(COALESCE(NEW.record -> '$.policy.volumes', NEW.job -> '$.plan.containment.policy.volumes')); INSERT OR IGNORE INTO roots SELECT NEW.id, value ->> '$.digest', NEW.tenant FROM json_each(NEW.record, '$.artifacts'); END
CREATE TABLE sandboxes ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX sandboxes_of_tenant ON sandboxes (tenant, parent, sequence)
CREATE TABLE services ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX services_of_tenant ON services (tenant, parent, sequence)
CREATE TABLE shared ( kind TEXT NOT NULL, id TEXT NOT NULL, tenant TEXT NOT NULL, revision INTEGER NOT NULL, holder TEXT, about TEXT, batch TEXT NOT NULL, changed INTEGER NOT NULL, noted_at INTEGER NOT NULL, PRIMARY KEY (kind, id) )
CREATE INDEX shared_changes ON shared (batch, changed) WHERE changed
CREATE INDEX shared_events ON shared (tenant, revision) WHERE kind = 'events'
CREATE INDEX shared_of_tenant ON shared (tenant)
CREATE TABLE snapshots ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX snapshots_of_tenant ON snapshots (tenant, parent, sequence)
CREATE TABLE sqlite_sequence(name,seq)
CREATE TABLE tasks ( sequence INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL , parent TEXT NOT NULL DEFAULT '', job TEXT, cancelled INTEGER NOT NULL DEFAULT 0, idempotency_key TEXT, request_hash TEXT)
CREATE INDEX tasks_by_end ON tasks (tenant, (COALESCE(CAST(round((julianday(record ->> '$.finished_at') - 2440587.5) * 86400000) AS INTEGER), 0) * 1000000 + sequence % 1000000)) WHERE finished
CREATE UNIQUE INDEX tasks_by_idempotency_key ON tasks (tenant, idempotency_key) WHERE idempotency_key IS NOT NULL
CREATE INDEX tasks_of_tenant ON tasks (tenant, sequence)
CREATE TABLE templates ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX templates_of_tenant ON templates (tenant, parent, sequence)
CREATE TABLE tenants ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX tenants_of_tenant ON tenants (tenant, parent, sequence)
CREATE TABLE unsynced_files ( sequence INTEGER PRIMARY KEY AUTOINCREMENT, tenant TEXT NOT NULL, task TEXT NOT NULL, name TEXT NOT NULL, content BLOB NOT NULL )
CREATE TRIGGER unsynced_files_of_deleted_tasks AFTER DELETE ON tasks BEGIN DELETE FROM unsynced_files WHERE task = OLD.id; END
CREATE INDEX unsynced_files_of_task ON unsynced_files (task)
CREATE TABLE usage ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX usage_by_hour ON usage (parent, id)
CREATE INDEX usage_of_tenant ON usage (tenant, parent, id)
CREATE TABLE volumes ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX volumes_of_tenant ON volumes (tenant, parent, sequence)
CREATE TABLE webhooks ( sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, parent TEXT NOT NULL, finished INTEGER NOT NULL, record TEXT NOT NULL, job TEXT )
CREATE INDEX webhooks_of_tenant ON webhooks (tenant, parent, sequence)
