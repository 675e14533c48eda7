//! Generates the gRPC code with protox, so that no `protoc` is needed.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let mut compiler = protox::Compiler::new(["../../proto"])?;
    compiler.include_source_info(true).open_file("vivad/v1/vivad.proto")?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    let builder = tonic_prost_build::configure().bytes(".").type_attribute(".", "#[derive(serde::Serialize)]");
    let named = |function| format!("#[serde(serialize_with = \"crate::{function}\")]");
    let builder = builder.field_attribute("finish_reason", named("finish_reason"));
    let builder = builder.field_attribute("end_reason", named("end_reason"));
    let builder = ["audio", "image", "header", "utf8"]
        .into_iter()
        .fold(builder, |builder, field| builder.field_attribute(field, "#[serde(skip)]"));
    Ok(builder.compile_fds(compiler.file_descriptor_set())?)
}
