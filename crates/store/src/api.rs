//! What the hub says about a repository. hf-hub's own listing leaves out the files' hashes.

use anyhow::{Context, Result, bail};
use hf_hub::HFClient;
use reqwest::{
    Response, StatusCode,
    header::{HeaderMap, LINK, RETRY_AFTER},
};
use serde::Deserialize;
use std::{collections::HashMap, time::Duration};

const TIMEOUT: Duration = Duration::from_secs(30);
const ATTEMPTS: u32 = 5;
/// The hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
pub const NEEDS_A_TOKEN: &str = "if it is private or gated, accept its terms on the hub and set HF_TOKEN";

#[derive(Deserialize)]
pub struct Listed {
    path: String,
    #[serde(default)]
    pub size: u64,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl Listed {
    /// The hub has one for each LFS file, which includes all weights. For a gated model it may send asterisks.
    pub fn sha256(&self) -> Option<&str> {
        self.lfs.as_ref().map(|lfs| lfs.oid.as_str()).filter(|hash| !hash.contains('*'))
    }
}

pub async fn commit(name: &str, revision: &str) -> Result<String> {
    #[derive(Deserialize)]
    struct Info {
        sha: String,
    }
    let url = format!("{}/revision/{}", root(name)?, revision.replace('/', "%2F"));
    Ok(get(&url, name, revision).await?.json::<Info>().await.context("the hub named no commit")?.sha)
}

/// The files, by path.
pub async fn list(name: &str, commit: &str) -> Result<HashMap<String, Listed>> {
    let mut files = HashMap::new();
    let mut page = Some(format!("{}/tree/{commit}?recursive=true", root(name)?));
    while let Some(url) = page {
        let response = get(&url, name, commit).await?;
        page = next_page(response.headers());
        files.extend(response.json::<Vec<Listed>>().await?.into_iter().map(|file| (file.path.clone(), file)));
    }
    Ok(files)
}

fn root(name: &str) -> Result<String> {
    Ok(format!("{}/api/models/{name}", HFClient::new()?.endpoint()))
}

async fn get(url: &str, name: &str, revision: &str) -> Result<Response> {
    let token_path = std::env::var_os("HF_TOKEN_PATH").map_or_else(|| hf_hub::hf_home().join("token"), Into::into);
    let token = std::env::var("HF_TOKEN").ok().filter(|token| !token.is_empty());
    let token = token.or_else(|| std::fs::read_to_string(token_path).ok());
    let client = reqwest::Client::builder().timeout(TIMEOUT).build()?;
    let mut attempt = 0;
    loop {
        attempt += 1;
        let backoff = Duration::from_millis(100 << attempt);
        let request = token.iter().fold(client.get(url), |request, token| request.bearer_auth(token.trim()));
        let response = match request.send().await {
            Ok(response) => response,
            Err(error) if attempt < ATTEMPTS && !error.is_timeout() => {
                tokio::time::sleep(backoff).await;
                continue;
            }
            Err(error) => return Err(error).context(format!("{name} is not a folder, and the hub cannot be reached")),
        };
        let lacks_revision = response.headers().get("x-error-code").is_some_and(|code| code == "RevisionNotFound");
        match response.status() {
            status if status.is_success() => return Ok(response),
            _ if lacks_revision => bail!("{name} has no revision `{revision}`"),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => {
                bail!("{name} is not a folder, and the hub does not offer it; check the name, and {NEEDS_A_TOKEN}")
            }
            StatusCode::TOO_MANY_REQUESTS if attempt < ATTEMPTS => {
                wait_out_rate_limit(asked_wait(response.headers())).await
            }
            StatusCode::TOO_MANY_REQUESTS => bail!("the hub limits this host's requests; try later, or set HF_TOKEN"),
            status if status.is_server_error() && attempt < ATTEMPTS => tokio::time::sleep(backoff).await,
            status => bail!("the hub answers {status} about {name}"),
        }
    }
}

pub async fn wait_out_rate_limit(asked: Option<Duration>) {
    let wait = asked.unwrap_or(Duration::from_secs(5)).min(LONGEST_WAIT);
    tracing::warn!(
        "the hub limits this host's requests, so vivad waits {} s; HF_TOKEN raises the limit",
        wait.as_secs()
    );
    tokio::time::sleep(wait).await;
}

/// From `Retry-After`, or from the hub's own `RateLimit: "api";r=0;t=55`.
fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let seconds = text(RETRY_AFTER.as_str())
        .or_else(|| text("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t=")));
    seconds?.parse().ok().map(Duration::from_secs)
}

/// The hub lists a large repository in pages, each with a `Link` header that names the next.
fn next_page(headers: &HeaderMap) -> Option<String> {
    let link = headers.get(LINK)?.to_str().ok()?.split(',').find(|link| link.contains(r#"rel="next""#))?;
    Some(link.split_once('<')?.1.split_once('>')?.0.into())
}
