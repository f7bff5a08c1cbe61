//! Template signatures. A template's digest covers every layer and setting, so one signature covers
//! them all.

use std::sync::Arc;

use hotcell_api::{Code, Result, Signature, TemplateStatus, from_base64, parse_public_key};
use hotcell_guests::Template;
use hotcell_sync::lock;
use hotcell_tenant::Caller;
use ring::signature::{ED25519, UnparsedPublicKey};

use super::Templates;

const MAX_SIGNATURES: usize = 16;

impl Templates {
    pub async fn sign_template(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        signature: Signature,
    ) -> Result<TemplateStatus> {
        let template = self.catalog.own_template(&caller.tenant, name)?;
        if !is_valid(&signature, &template) {
            return Err(
                Code::InvalidRequest.because("the signature is not that key's for this template")
            );
        }
        let (service, caller, name) = (self.clone(), caller.clone(), name.to_owned());
        caller
            .tenant
            .clone()
            .run_detached(async move {
                let _alone = service.naming(&caller.tenant).await?;
                let mut record = lock(&template.record).clone();
                record.signatures.retain(|earlier| earlier.public_key != signature.public_key);
                if record.signatures.len() >= MAX_SIGNATURES {
                    return Err(Code::LimitExceeded.because(format!(
                        "a template can have at most {MAX_SIGNATURES} signatures"
                    )));
                }
                let detail = format!("{} by {}", template.digest, signature.public_key);
                record.signatures.push(signature);
                service
                    .save_templates(&caller, "template.sign", detail, vec![(template, record)])
                    .await?;
                service.template(&caller.tenant, &name)
            })
            .await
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
