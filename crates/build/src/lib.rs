//! Finds and links libtorch from a build script.
//!
//! Cargo does not pass a library's linker arguments on to the programs that use it, so a program
//! built on tch needs this line in the `main` of its own `build.rs`:
//!
//! ```no_run
//! ebbtide_build::link_libtorch();
//! ```

mod locate;

pub use locate::{Error, Libtorch};

/// Links this package's binaries, examples and tests so that they find libtorch when they start,
/// and keep its CUDA half.
///
/// When there is no libtorch, the build fails with the remedy, except on docs.rs, which links
/// nothing.
pub fn link_libtorch() {
    match Libtorch::find() {
        Ok(Libtorch { lib_dir, .. }) => {
            let lib_dir = lib_dir.display();
            println!("cargo::rustc-link-search=native={lib_dir}");
            println!("cargo::rustc-link-arg=-Wl,-rpath,{lib_dir}");
            // Nothing calls into libtorch.so, so the linker would drop it, but it is what loads
            // the library that registers the CUDA kernels.
            println!("cargo::rustc-link-arg=-Wl,--no-as-needed");
            println!("cargo::rustc-link-arg=-ltorch");
        }
        Err(_) if std::env::var_os("DOCS_RS").is_some() => {}
        Err(error) => println!("cargo::error={error}"),
    }
}
