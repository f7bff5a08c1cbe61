//! Access tokens, each of which gives one API key's access to one sandbox. A token is derived and
//! never stored, so it survives pauses and restarts, and stops working when its key is revoked.

use hotcell_api::Result;
use hotcell_sync::lock;
use hotcell_tenant::Caller;
use serde_json::{Value, json};

use super::Sandboxes;
use super::e2b::E2bOptions;

const MAX_TOKEN_HOLDERS: usize = 16;

impl E2bOptions {
    pub fn add_token_holder(&mut self, caller: &Caller) {
        self.token_holders.retain(|holder| holder != caller.actor());
        self.token_holders.push(caller.actor().into());
        self.token_holders.drain(..self.token_holders.len().saturating_sub(MAX_TOKEN_HOLDERS));
    }
}

impl Sandboxes {
    /// Returns the caller's access token, and records the holder for [`Sandboxes::find_token`].
    pub async fn issue_token(&self, caller: &Caller, sandbox: &str) -> Result<String> {
        let holders = self
            .active(&caller.tenant, sandbox)
            .map(|it| it.e2b_options.token_holders)
            .unwrap_or_default();
        if !holders.iter().any(|holder| holder == caller.actor()) {
            let holder = caller.clone();
            let add = move |e2b_options: &mut E2bOptions| e2b_options.add_token_holder(&holder);
            self.change_e2b_options(&caller.tenant, sandbox, add).await?;
        }
        Ok(self.access_token_of(caller.actor(), sandbox))
    }

    /// Returns the holder of a valid access token, whether or not the sandbox exists.
    pub fn holder_of_token(&self, sandbox: &str, token: &[u8]) -> Option<Caller> {
        let (actor, _) = str::from_utf8(token).ok()?.split_once('_')?;
        is_same(self.access_token_of(actor, sandbox).as_bytes(), token)
            .then(|| self.keys.caller_named(actor))?
    }

    /// Returns the holder and sandbox of the first access token that `fits`.
    pub fn find_token(&self, fits: impl Fn(&str) -> bool) -> Option<(Caller, String)> {
        let here = self.live.all().into_iter();
        let here =
            here.map(|live| (live.id.clone(), lock(&live.job).e2b_options.token_holders.clone()));
        here.chain(self.directory.token_holders_elsewhere()).find_map(|(sandbox, holders)| {
            let holder =
                holders.iter().find(|holder| fits(&self.access_token_of(holder, &sandbox)))?;
            Some((self.keys.caller_named(holder)?, sandbox))
        })
    }

    /// Returns the token for all ports of a sandbox, which may be handed to its visitors.
    pub fn visitors_token(&self, sandbox: &str) -> String {
        self.token(&json!(["visitors", sandbox]))
    }

    /// Returns a keyed hash, which nobody can compute or check a guess against without the host's
    /// key.
    pub fn blind_hash(&self, value: &Value) -> String {
        self.host_keys.ring().blind_hash(value.to_string().as_bytes())
    }

    /// Like [`Sandboxes::blind_hash`], for a value that a rotation of tokens must change.
    pub(crate) fn token(&self, value: &Value) -> String {
        self.host_keys.ring().token(value.to_string().as_bytes())
    }

    /// `sandbox` may also be the name of something else that a token can open.
    pub fn access_token_of(&self, actor: &str, sandbox: &str) -> String {
        format!("{actor}_{}", self.token(&json!(["pass", actor, sandbox])))
    }
}

/// Compares a secret with a guess in constant time, by comparing their hashes.
pub fn is_same(secret: &[u8], guess: &[u8]) -> bool {
    blake3::hash(secret) == blake3::hash(guess)
}
