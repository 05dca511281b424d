//! Generates the gRPC bindings, and orders a release's code. protox stands in for `protoc`, so none need be installed.

use std::env;

const TEXT_ORDER: &str = "scripts/text-order.ld";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    let descriptors = protox::compile(["csi.proto", "berth.proto"], ["proto"])?;
    tonic_prost_build::configure().btree_map(".").bytes(".berth.v1.Chunk").compile_fds(descriptors)?;

    // The flags of .cargo/config.toml, and no others: those may choose a linker that takes no script.
    let has_own_flags = env::var("CARGO_ENCODED_RUSTFLAGS")? == "-Csymbol-mangling-version=v0";
    if has_own_flags && env::var("PROFILE")? == "release" && env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        println!("cargo:rerun-if-changed={TEXT_ORDER}");
        println!("cargo:rustc-link-arg-bins=-T{}/{TEXT_ORDER}", env::var("CARGO_MANIFEST_DIR")?);
    }
    Ok(())
}
