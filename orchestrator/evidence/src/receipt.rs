//! An in-toto statement in a DSSE envelope, signed with Ed25519.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
use ring::signature::{ED25519, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{HostKeys, Unverified};

const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";
pub const OF_TASK: &str = "urn:hotcell:task:v1";
pub const OF_SANDBOX: &str = "urn:hotcell:sandbox:v1";
/// The DER prefix of an Ed25519 `SubjectPublicKeyInfo`.
const DER_PREFIX: [u8; 12] =
    [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Receipt)]
pub struct Envelope {
    pub payload_type: String,
    /// The statement, in base64.
    pub payload: String,
    pub signatures: Vec<ReceiptSignature>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ReceiptSignature {
    /// A hint, which is not signed.
    #[serde(default)]
    pub keyid: String,
    pub sig: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Statement {
    #[serde(rename = "_type")]
    kind: String,
    pub subject: Vec<Subject>,
    predicate_type: String,
    pub predicate: serde_json::Value,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub name: String,
    pub digest: BTreeMap<String, String>,
}

impl Subject {
    /// Each digest is `ALGORITHM:HEX`.
    pub fn new(name: impl Into<String>, digests: [&str; 2]) -> Self {
        let digests = digests.into_iter().filter_map(|digest| digest.split_once(':'));
        let digest = digests.map(|(algorithm, hex)| (algorithm.into(), hex.into())).collect();
        Self { name: name.into(), digest }
    }
}

impl Statement {
    /// The id of its task or sandbox.
    pub fn owner(&self) -> &str {
        let field = if self.predicate_type == OF_SANDBOX { "sandbox" } else { "task" };
        self.predicate[field].as_str().unwrap_or_default()
    }
}

impl Envelope {
    /// `predicate_type` is [`OF_TASK`] or [`OF_SANDBOX`].
    pub fn sign(
        keys: &HostKeys,
        subject: Vec<Subject>,
        predicate_type: &str,
        predicate: serde_json::Value,
    ) -> Self {
        let statement = Statement {
            kind: STATEMENT_TYPE.into(),
            subject,
            predicate_type: predicate_type.into(),
            predicate,
        };
        let payload = serde_json::to_vec(&statement).expect("a statement is plain data");
        let (key, signature) = keys.sign(&signed_bytes(PAYLOAD_TYPE, &payload));
        let sig = BASE64_STANDARD.encode(signature);
        Self {
            payload_type: PAYLOAD_TYPE.into(),
            payload: BASE64_STANDARD.encode(payload),
            signatures: vec![ReceiptSignature { keyid: key.to_string(), sig }],
        }
    }

    /// Checks the signature and returns the statement, which is not parsed before that check.
    pub fn verify(&self, trusted: &[PublicKey]) -> Result<Statement, Unverified> {
        let decode = |text: &str| {
            BASE64_STANDARD
                .decode(text)
                .or_else(|_| BASE64_URL_SAFE.decode(text))
                .unwrap_or_default()
        };
        let payload = decode(&self.payload);
        let message = signed_bytes(&self.payload_type, &payload);
        let is_signed_by = |key: &PublicKey| {
            let key = UnparsedPublicKey::new(&ED25519, &key.0);
            self.signatures
                .iter()
                .any(|signature| key.verify(&message, &decode(&signature.sig)).is_ok())
        };
        if !trusted.iter().any(is_signed_by) {
            return Err(Unverified("the receipt was changed, or another key signed it".into()));
        }
        let is_ours = |it: &Statement| {
            [&self.payload_type, &it.kind] == [PAYLOAD_TYPE, STATEMENT_TYPE]
                && [OF_TASK, OF_SANDBOX].contains(&it.predicate_type.as_str())
        };
        let statement = serde_json::from_slice(&payload).ok().filter(is_ours);
        statement.ok_or_else(|| {
            Unverified(
                "what was signed is no receipt that this Hotcell knows; upgrade Hotcell".into(),
            )
        })
    }
}

/// DSSE's pre-authentication encoding.
fn signed_bytes(kind: &str, payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {kind} {} ", kind.len(), payload.len()).as_bytes(), payload].concat()
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublicKey(pub(crate) Vec<u8>);

impl PublicKey {
    pub fn pem(&self) -> String {
        let der = BASE64_STANDARD.encode([&DER_PREFIX[..], &self.0].concat());
        format!("-----BEGIN PUBLIC KEY-----\n{der}\n-----END PUBLIC KEY-----\n")
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ed25519:{}", BASE64_STANDARD.encode(&self.0))
    }
}

impl FromStr for PublicKey {
    type Err = Unverified;

    /// Parses `ed25519:BASE64` or PEM.
    fn from_str(text: &str) -> Result<Self, Unverified> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let bytes = match text.strip_prefix("ed25519:") {
            Some(bare) => BASE64_STANDARD.decode(bare).ok(),
            None => {
                let body: String =
                    text.lines().map(str::trim).filter(|line| !line.starts_with("-----")).collect();
                BASE64_STANDARD
                    .decode(body)
                    .ok()
                    .and_then(|der| Some(der.strip_prefix(&DER_PREFIX)?.to_vec()))
            }
        };
        bytes
            .filter(|bytes| bytes.len() == 32)
            .map(Self)
            .ok_or_else(|| Unverified("it is no Ed25519 public key".into()))
    }
}
