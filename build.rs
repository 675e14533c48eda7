//! Tests on outside data and real models run where `VIVAD_TEST_DATA` is set, and show as ignored elsewhere.

fn main() {
    println!("cargo::rerun-if-env-changed=VIVAD_TEST_DATA");
    println!("cargo::rustc-check-cfg=cfg(outside_data)");
    if std::env::var_os("VIVAD_TEST_DATA").is_some_and(|folder| !folder.is_empty()) {
        println!("cargo::rustc-cfg=outside_data");
    }
}
