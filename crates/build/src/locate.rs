//! The search for libtorch. It must agree with torch-sys's, or a program would mix two builds.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

const DESCRIBE_TORCH: &str =
    "import torch; print(torch.compiled_with_cxx11_abi(), torch.__path__[0])";

/// An installation of libtorch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Libtorch {
    /// The folders to search for its headers.
    pub include_dirs: Vec<PathBuf>,
    /// The folder that holds its shared libraries.
    pub lib_dir: PathBuf,
    /// Whether it was built with `_GLIBCXX_USE_CXX11_ABI=1`.
    pub cxx11_abi: bool,
}

/// Why libtorch was not found. Each message is one line, as `cargo::error` needs.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing says where libtorch is.
    #[error(
        "libtorch was not found; set LIBTORCH_USE_PYTORCH=1 to use the torch of the active Python \
         environment, or set LIBTORCH to the folder that holds libtorch's lib and include"
    )]
    NotConfigured,
    /// Python could not describe its torch.
    #[error(
        "LIBTORCH_USE_PYTORCH is set, but `{python}` could not import torch ({cause}); activate \
         an environment that has torch, or unset the variable and set LIBTORCH"
    )]
    Python {
        /// The interpreter that was run.
        python: &'static str,
        /// What went wrong.
        cause: String,
    },
    /// The folder that was named holds no libtorch.
    #[error(
        "{} holds no libtorch.so; set LIBTORCH to the folder that holds libtorch's lib and include",
        lib_dir.display()
    )]
    Missing {
        /// The folder that was searched.
        lib_dir: PathBuf,
    },
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<OsString>;

impl Libtorch {
    /// Finds the libtorch that tch links, and tells Cargo to look again when the answer may change.
    ///
    /// The first of these wins:
    ///
    /// 1. the torch of the active Python environment, if `LIBTORCH_USE_PYTORCH` is set;
    /// 2. the folder `LIBTORCH`;
    /// 3. a system-wide installation in `/usr`.
    ///
    /// `LIBTORCH_INCLUDE`, `LIBTORCH_LIB` and `LIBTORCH_CXX11_ABI` amend the last two.
    pub fn find() -> Result<Self, Error> {
        Self::find_with(&|name| {
            println!("cargo::rerun-if-env-changed={name}");
            env::var_os(name)
        })
    }

    fn find_with(variable: Variables) -> Result<Self, Error> {
        let found = match variable("LIBTORCH_USE_PYTORCH") {
            Some(_) => Self::from_python()?,
            None => Self::from_folders(variable)?,
        };
        if !found.lib_dir.join("libtorch.so").exists() {
            return Err(Error::Missing {
                lib_dir: found.lib_dir,
            });
        }
        Ok(found)
    }

    fn from_python() -> Result<Self, Error> {
        // Not watched, since torch-sys does not watch it: the two must go stale together.
        let python = match env::var_os("VIRTUAL_ENV") {
            Some(_) => "python",
            None => "python3",
        };
        let failed = |cause| Error::Python { python, cause };
        let output = Command::new(python)
            .args(["-c", DESCRIBE_TORCH])
            .output()
            .map_err(|error| failed(error.to_string()))?;
        match last_line(&output.stdout).split_once(' ') {
            Some((abi, root)) if output.status.success() => {
                Ok(Self::under(root.as_ref(), root.as_ref(), abi == "True"))
            }
            _ => Err(failed(last_line(&output.stderr))),
        }
    }

    fn from_folders(variable: Variables) -> Result<Self, Error> {
        let system = || {
            Path::new("/usr/lib/libtorch.so")
                .exists()
                .then(|| "/usr".into())
        };
        let root = variable("LIBTORCH")
            .or_else(system)
            .ok_or(Error::NotConfigured)?;
        let root_for = |name| PathBuf::from(variable(name).unwrap_or_else(|| root.clone()));
        let cxx11_abi = variable("LIBTORCH_CXX11_ABI").is_none_or(|abi| abi != "0");
        Ok(Self::under(
            &root_for("LIBTORCH_INCLUDE"),
            &root_for("LIBTORCH_LIB"),
            cxx11_abi,
        ))
    }

    fn under(include_root: &Path, lib_root: &Path, cxx11_abi: bool) -> Self {
        let include = include_root.join("include");
        let frontend = include.join("torch/csrc/api/include");
        Self {
            include_dirs: vec![include, frontend],
            lib_dir: lib_root.join("lib"),
            cxx11_abi,
        }
    }
}

fn last_line(output: &[u8]) -> String {
    let text = String::from_utf8_lossy(output);
    text.lines().last().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn find(variables: &[(&str, &Path)]) -> Result<Libtorch, Error> {
        Libtorch::find_with(&|name| {
            let (_, value) = variables.iter().find(|(key, _)| *key == name)?;
            Some(value.into())
        })
    }

    fn installation() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("lib")).unwrap();
        fs::write(root.path().join("lib/libtorch.so"), "").unwrap();
        root
    }

    #[test]
    fn one_variable_names_headers_and_libraries() {
        let root = installation();
        let found = find(&[("LIBTORCH", root.path())]).unwrap();
        assert_eq!(found.include_dirs[0], root.path().join("include"));
        assert_eq!(found.lib_dir, root.path().join("lib"));
        assert!(found.cxx11_abi);
    }

    #[test]
    fn the_other_variables_amend_it() {
        let libraries = installation();
        let found = find(&[
            ("LIBTORCH", "/overridden".as_ref()),
            ("LIBTORCH_INCLUDE", "/headers".as_ref()),
            ("LIBTORCH_LIB", libraries.path()),
            ("LIBTORCH_CXX11_ABI", "0".as_ref()),
        ])
        .unwrap();
        assert_eq!(found.include_dirs[0], Path::new("/headers/include"));
        assert_eq!(found.lib_dir, libraries.path().join("lib"));
        assert!(!found.cxx11_abi);
    }

    #[test]
    fn a_wrong_folder_is_named_with_the_remedy() {
        let empty = tempfile::tempdir().unwrap();
        let message = find(&[("LIBTORCH", empty.path())]).unwrap_err().to_string();
        assert!(
            message.contains(empty.path().to_str().unwrap()),
            "{message}"
        );
        assert!(message.contains("set LIBTORCH"), "{message}");
    }
}
