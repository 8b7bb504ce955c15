//! Names the library as the driver is named, so that once loaded it answers for `libcuda.so.1`.

fn main() {
    println!("cargo::rustc-link-arg=-Wl,-soname,libcuda.so.1");
    println!("cargo::rerun-if-changed=build.rs");
}
