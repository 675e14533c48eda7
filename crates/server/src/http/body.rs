//! Reads a request's body, held to the limits while it comes in.

use super::{Failure, Result, fields::Fields};
use axum::{
    body::HttpBody,
    extract::{FromRequest, Multipart, Request},
    http::{StatusCode, request::Parts},
};
use bytes::Bytes;
use futures::StreamExt;
use serde_json::{Map, Value};
use std::{sync::Arc, time::Duration};
use tokio::time::timeout;
use vivad_engine::{BODY_COPIES, Engine, Error, JsonShape, Reservation, parse_json, prepare};

/// The memory charged for each JSON value. One of two bytes on the wire takes this many once parsed.
const VALUE_BYTES: u64 = 160;
const MAX_VALUES: u64 = 1 << 20;
/// The limit on a form's fields. Each keyword is a field, so it is high enough that too many keywords get their own
/// error.
const MAX_FORM_FIELDS: usize = 1024;

struct Whole {
    parts: Parts,
    bytes: Bytes,
    held: Reservation,
}

impl Whole {
    async fn read(request: Request, engine: &Engine) -> Result<Self> {
        let (parts, body) = request.into_parts();
        let limits = &engine.config.limits;
        let within = |size: u64| {
            let limit = limits.request_size.0;
            let message = || format!("the body has {size} bytes or more, and `limits.request_size` is {limit}");
            (size <= limit).then_some(size).ok_or_else(|| Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message()))
        };
        within(body.size_hint().lower())?;
        let mut pieces = body.into_data_stream();
        let mut bytes = Vec::new();
        let mut held = engine.host_memory.empty_reservation();
        let idle = |_| Error::TimedOut("the body stalled for `limits.idle_seconds`".into());
        while let Some(piece) = timeout(Duration::from_secs(limits.idle_seconds), pieces.next()).await.map_err(idle)? {
            let piece = piece.map_err(|_| Failure::invalid("the body broke off"))?;
            held.grow_to(BODY_COPIES * within((bytes.len() + piece.len()) as u64)?)?;
            bytes.extend_from_slice(&piece);
        }
        Ok(Self { parts, bytes: bytes.into(), held })
    }
}

/// A JSON object, whatever the content type says: Ollama's own examples send none.
pub struct Object(pub Fields, pub Reservation);

impl FromRequest<Arc<Engine>> for Object {
    type Rejection = Failure;

    async fn from_request(request: Request, engine: &Arc<Engine>) -> Result<Self> {
        let Whole { bytes, mut held, .. } = Whole::read(request, engine).await?;
        let parse = move || {
            let values = JsonShape::of(&bytes).values;
            if values > MAX_VALUES {
                return Err(Failure::invalid(format!(
                    "the body has {values} JSON values, and the limit is {MAX_VALUES}"
                )));
            }
            held.grow_to(BODY_COPIES * bytes.len() as u64 + VALUE_BYTES * values)?;
            match parse_json(&bytes) {
                Ok(Value::Object(map)) => Ok(Self(map.into(), held)),
                Ok(_) => Err(Failure::invalid("the body is not a JSON object")),
                Err(error) => Err(Failure::invalid(format!("the body is not JSON in UTF-8: {error}"))),
            }
        };
        prepare(move || Ok(parse())).await?
    }
}

/// A form's `file`, and its other fields as text. Those whose names end in `[]` make a list.
pub struct Upload(pub Bytes, pub Fields, pub Reservation);

impl FromRequest<Arc<Engine>> for Upload {
    type Rejection = Failure;

    async fn from_request(request: Request, engine: &Arc<Engine>) -> Result<Self> {
        let Whole { parts, bytes, held } = Whole::read(request, engine).await?;
        let broken = || Failure::invalid("the body is not whole multipart/form-data");
        let request = Request::from_parts(parts, bytes.into());
        let mut form = Multipart::from_request(request, &()).await.map_err(|_| broken())?;
        let mut file = None;
        let mut map = Map::new();
        for _ in 0..=MAX_FORM_FIELDS {
            let Some(field) = form.next_field().await.map_err(|_| broken())? else {
                let file = file.ok_or_else(|| Failure::of_field("file".into(), "is missing"))?;
                return Ok(Self(file, map.into(), held));
            };
            let name = field.name().unwrap_or_default().to_owned();
            let bytes = field.bytes().await.map_err(|_| broken())?;
            if name == "file" {
                if file.replace(bytes).is_some() {
                    return Err(Failure::of_field(name, "may come only once"));
                }
                continue;
            }
            let text = str::from_utf8(&bytes).map_err(|_| Failure::invalid("a field beside `file` is not UTF-8"))?;
            match name.strip_suffix("[]").map(|name| map.entry(name).or_insert(Value::Array(Vec::new()))) {
                Some(Value::Array(list)) => list.push(text.into()),
                _ => _ = map.insert(name, text.into()),
            }
        }
        Err(Failure::invalid(format!("the form has more than {MAX_FORM_FIELDS} fields")))
    }
}
