//! Bearer keys.

use anyhow::{Result, ensure};
use axum::http::{Extensions, HeaderMap, header::AUTHORIZATION};
use sha2::{Digest, Sha256};
use std::{collections::HashSet, path::PathBuf};
use vivad_engine::{Config, read_text};

/// Keys are looked up by their SHA-256 digests, so a lookup's timing tells nothing about a key.
type Digests = HashSet<[u8; 32]>;

/// The accepted API keys. If there are none of either kind, every call passes.
#[derive(Default)]
pub struct Keys {
    ordinary: Digests,
    admin: Digests,
}

/// Stands for the key of a call that has passed, in its request's extensions. It is 0 on a server with no keys.
#[derive(Clone, Copy, Default)]
pub struct Caller(pub u64);

impl Caller {
    pub fn of(extensions: &Extensions) -> Self {
        extensions.get().copied().unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub enum Denied {
    Unknown,
    NotAdmin,
    ForeignPage,
}

impl Denied {
    pub fn message(self) -> &'static str {
        match self {
            Self::Unknown => "the key is missing or wrong; send it as `Authorization: Bearer KEY`",
            Self::NotAdmin => "this call needs an admin key, from `server.admin_keys_file` or VIVAD_ADMIN_KEYS",
            Self::ForeignPage => {
                "this `Origin` or `Host` is another site's; list it in `server.allowed_origins`, or set a key"
            }
        }
    }
}

impl Keys {
    /// Reads the keys from both the config's files and the environment.
    pub fn read(config: &Config) -> Result<Self> {
        let file = |path: &Option<PathBuf>| path.as_ref().map(|path| config.folder().join(path));
        let ordinary = read(file(&config.server.api_keys_file), "VIVAD_API_KEYS")?;
        let admin = read(file(&config.server.admin_keys_file), "VIVAD_ADMIN_KEYS")?;
        ensure!(ordinary.is_disjoint(&admin), "an admin key is also among the ordinary keys; give each role its own");
        Ok(Self { ordinary, admin })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ordinary.is_empty() && self.admin.is_empty()
    }

    pub(crate) fn check(&self, headers: &HeaderMap, needs_admin: bool) -> Result<Caller, Denied> {
        let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let bearer = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        // Anthropic's clients send their key in this header.
        let api_key = headers.get("x-api-key").and_then(|value| value.to_str().ok());
        let among = |keys: &Digests| {
            let found =
                bearer.into_iter().chain(api_key).map(|key| digest(key.trim())).find(|key| keys.contains(key))?;
            Some(Caller(u64::from_le_bytes(*found.first_chunk()?)))
        };
        match (among(&self.admin), among(&self.ordinary)) {
            (Some(caller), _) => Ok(caller),
            (None, Some(_)) if needs_admin => Err(Denied::NotAdmin),
            (None, Some(caller)) => Ok(caller),
            (None, None) => Err(Denied::Unknown),
        }
    }
}

fn digest(key: &str) -> [u8; 32] {
    Sha256::digest(key).into()
}

fn read(file: Option<PathBuf>, variable: &str) -> Result<Digests> {
    let listed = std::env::var_os(variable).unwrap_or_default();
    let mut keys = digests(listed.to_string_lossy().split(','), &format!("{variable}, entry"))?;
    if let Some(path) = file {
        let text = read_text(&path)?;
        let lines = text.lines().map(|line| if line.trim_start().starts_with('#') { "" } else { line });
        let more = digests(lines, &format!("{}, line", path.display()))?;
        // An empty file is refused, because a secret that failed to mount would otherwise leave the server open.
        ensure!(!more.is_empty(), "{} has no key; write one on each line", path.display());
        keys.extend(more);
    }
    Ok(keys)
}

fn digests<'a>(keys: impl Iterator<Item = &'a str>, place: &str) -> Result<Digests> {
    let checked = |(key, number): (&str, usize)| {
        ensure!(key.bytes().all(|byte| byte.is_ascii_graphic()), "{place} {number}: a key is ASCII, with no spaces");
        Ok(digest(key))
    };
    keys.map(str::trim).zip(1..).filter(|(key, _)| !key.is_empty()).map(checked).collect()
}
