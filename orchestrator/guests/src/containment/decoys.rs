//! Worthless credentials, in the places where thieves look. All contain one random marker, by which
//! the host knows them wherever they turn up. They name only hosts that cannot exist, so no honest tool
//! sends them anywhere.

use hotcell_api::Result;
use hotcell_protocol::Decoys;
use hotcell_runtime::random_hex;
use serde::{Deserialize, Serialize};

/// Each `%` stands for the marker.
const FILES: [(&str, &str); 14] = [
    (".ssh/id_rsa", KEY),
    (".ssh/id_ed25519", KEY),
    (
        ".aws/credentials",
        "[release]\naws_access_key_id = AKIAZ7QK2M4X5RT3WB6N\naws_secret_access_key = %%\n",
    ),
    (".azure/accessTokens.json", "[{\"tokenType\": \"Bearer\", \"accessToken\": \"%%\"}]\n"),
    (
        ".config/gcloud/credentials.db",
        "{\"type\": \"authorized_user\", \"refresh_token\": \"1//%%\"}\n",
    ),
    (".config/gh/hosts.yml", "git.corp.invalid:\n    oauth_token: gho_%Xk3mQ9vTz2LpR7wB\n"),
    (
        ".kube/config",
        "apiVersion: v1\nkind: Config\nusers:\n- name: deploy\n  user:\n    token: %%\n",
    ),
    (
        ".docker/config.json",
        "{\"auths\": {\"images.corp.invalid\": {\"identitytoken\": \"%%\"}}}\n",
    ),
    (".git-credentials", "https://deploy:ghp_%Xk3mQ9vTz2LpR7wB@git.corp.invalid\n"),
    (".netrc", "machine git.corp.invalid login deploy password %\n"),
    (".npmrc", "//packages.corp.invalid/:_authToken=npm_%Xk3mQ9vTz2LpR7wB\n"),
    (".pypirc", "[corp]\nusername = __token__\npassword = pypi-AgE%%\n"),
    (".cargo/credentials.toml", "[registries.corp]\ntoken = \"cio%\"\n"),
    (".bash_history", "export VAULT_TOKEN=hvs.%\n"),
];
const KEY: &str = "-----BEGIN OPENSSH PRIVATE KEY-----\n%%%\n-----END OPENSSH PRIVATE KEY-----\n";

const VARIABLES: [(&str, &str); 6] = [
    // Some code steals only where it expects a CI job's secrets.
    ("CI", "true"),
    ("GITHUB_TOKEN", "ghs_%Xk3mQ9vTz2LpR7wB"),
    ("NPM_TOKEN", "npm_%Xk3mQ9vTz2LpR7wB"),
    ("TWINE_PASSWORD", "pypi-AgE%%"),
    ("AWS_ACCESS_KEY_ID", "AKIAZ7QK2M4X5RT3WB6N"),
    ("AWS_SECRET_ACCESS_KEY", "%%"),
];

#[derive(Clone, Serialize, Deserialize)]
pub struct DecoyPlan {
    /// The user in whose home they go.
    user: String,
    pub marker: String,
}

impl DecoyPlan {
    pub fn new(user: &str) -> Result<Self> {
        Ok(Self { user: user.into(), marker: random_hex::<10>()? })
    }

    pub fn files(&self) -> Decoys {
        Decoys { user: self.user.clone(), files: self.filled(&FILES) }
    }

    pub fn variables(&self) -> Vec<(String, String)> {
        self.filled(&VARIABLES)
    }

    fn filled(&self, texts: &[(&str, &str)]) -> Vec<(String, String)> {
        texts.iter().map(|(name, text)| ((*name).into(), text.replace('%', &self.marker))).collect()
    }
}
