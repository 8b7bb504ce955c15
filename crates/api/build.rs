//! The one line that every program built on tch needs, here for the tests and the demo.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "tch")]
    ebbtide_build::link_libtorch();
}
