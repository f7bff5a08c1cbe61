//! Who vouches for a template. Its digest covers every layer and setting, so one signature does.

use std::sync::Arc;

use hotcell_api::{Code, Result, Signature, TemplateStatus, from_base64, parse_public_key};
use hotcell_sync::lock;
use ring::signature::{ED25519, UnparsedPublicKey};

use super::Template;
use crate::engine::Engine;
use crate::tenancy::Caller;

const MAX_SIGNATURES: usize = 16;

impl Engine {
    pub async fn sign_template(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        signature: Signature,
    ) -> Result<TemplateStatus> {
        let template = self.own_template(&caller.tenant, name)?;
        if !is_valid(&signature, &template) {
            return Err(
                Code::InvalidRequest.because("the signature is not that key's for this template")
            );
        }
        let (engine, caller, name) = (self.clone(), caller.clone(), name.to_owned());
        self.run_detached(&caller.tenant.clone(), async move {
            let _alone = engine.naming(&caller.tenant).await?;
            let mut record = lock(&template.record).clone();
            record.signatures.retain(|earlier| earlier.public_key != signature.public_key);
            if record.signatures.len() >= MAX_SIGNATURES {
                return Err(Code::LimitExceeded
                    .because(format!("a template can have at most {MAX_SIGNATURES} signatures")));
            }
            let detail = format!("{} by {}", template.digest, signature.public_key);
            record.signatures.push(signature);
            engine
                .save_templates(&caller, "template.sign", detail, vec![(template, record)])
                .await?;
            engine.template(&caller.tenant, &name)
        })
        .await
    }

    /// Built-in templates are the operator's own, and need none.
    pub(crate) fn require_trust(&self, template: &Template) -> Result<()> {
        let trust = &self.config.trust;
        let is_trusted = |signature: &Signature| trust.keys.contains(&signature.public_key);
        if !trust.require_signatures
            || template.is_built_in()
            || lock(&template.record).signatures.iter().any(is_trusted)
        {
            return Ok(());
        }
        let digest = template.digest;
        Err(Code::Untrusted.because(format!(
            "this host runs only templates that a key in trust.keys has signed; run `hotcell template sign {digest} --key FILE`"
        )))
    }
}

fn is_valid(signed: &Signature, template: &Template) -> bool {
    let parts =
        parse_public_key(&signed.public_key).zip(from_base64("", &signed.signature_base64).ok());
    let message = Signature::message(template.digest);
    parts.is_some_and(|(key, signature)| {
        UnparsedPublicKey::new(&ED25519, key).verify(message.as_bytes(), &signature).is_ok()
    })
}
