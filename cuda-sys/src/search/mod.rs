//! The candidate paths of each library, in order, each with where it came from.

mod glob;
mod listings;
#[cfg(test)]
mod tests;

use crate::api::Api;
use crate::attempt::{Origin, Outcome};
use glob::{exists, expand, with_file_name};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

/// Where a driver may be although the system's loader does not know of it, relative to the root.
const DRIVER_FOLDERS: &[&str] = &[
    "usr/lib/wsl/lib",
    "run/opengl-driver/lib",            // NixOS
    "usr/lib/aarch64-linux-gnu/nvidia", // Jetson
    "usr/lib/aarch64-linux-gnu/tegra",  // Jetson before JetPack 6
    "usr/local/nvidia/lib64",           // Kubernetes device plugins
    "usr/local/nvidia/lib",
    ".singularity.d/libs",      // Apptainer
    "usr/lib/x86_64-linux-gnu", // a container's ld.so.cache may be older than its mounts
    "usr/lib/aarch64-linux-gnu",
    "usr/lib64",
];

/// Where an operating system keeps runtimes. A `*` stands for any text within a name.
struct RuntimeLayout {
    /// The pattern of a runtime's file name.
    file: &'static str,
    /// The names that the system's loader knows runtimes by.
    names: [&'static str; 3],
    /// The environment variable that lists folders of libraries.
    library_path: &'static str,
    /// The folders to look in, under a toolkit or a conda environment.
    in_toolkit: &'static [&'static str],
    /// The folders that NVIDIA's wheels install into, under a Python environment.
    in_python: &'static [&'static str],
}

const LINUX: RuntimeLayout = RuntimeLayout {
    file: "libcudart.so*",
    names: ["libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0"],
    library_path: "LD_LIBRARY_PATH",
    in_toolkit: &["lib64", "lib", "targets/*/lib"],
    in_python: &["lib*/python*/site-packages/nvidia/cu*/lib"],
};

const WINDOWS: RuntimeLayout = RuntimeLayout {
    file: "cudart64_*.dll",
    names: ["cudart64_13.dll", "cudart64_12.dll", "cudart64_110.dll"],
    library_path: "PATH",
    in_toolkit: &["bin", "bin/x*64", "Library/bin", "Library/bin/x*64"],
    in_python: &[
        "Lib/site-packages/nvidia/cu*/bin",
        "Lib/site-packages/nvidia/cu*/bin/x*64",
    ],
};

/// A file that may be the library.
#[derive(Debug)]
pub(crate) struct Candidate {
    /// With the origins `SystemLoader` and `AlreadyLoaded` this may be a bare name, which the
    /// system's loader resolves.
    pub(crate) path: PathBuf,
    pub(crate) origin: Origin,
    /// The outcome, where it is known without opening anything.
    pub(crate) known_outcome: Option<Outcome>,
}

impl Candidate {
    pub(crate) fn new(path: PathBuf, origin: Origin, known_outcome: Option<Outcome>) -> Self {
        Self {
            path,
            origin,
            known_outcome,
        }
    }
}

/// The candidates on this machine, in the order in which to try them.
pub(crate) fn candidates(api: Api) -> Vec<Candidate> {
    let variable = |name: &str| std::env::var_os(name);
    CandidateList {
        root: Path::new("/"),
        variable: &variable,
        windows: cfg!(windows),
        list: Vec::new(),
    }
    .build(api)
}

/// The candidates so far. The machine is seen only through the other fields, so that a test can
/// describe any machine.
struct CandidateList<'a> {
    root: &'a Path,
    variable: &'a dyn Fn(&str) -> Option<OsString>,
    windows: bool,
    list: Vec<Candidate>,
}

impl CandidateList<'_> {
    fn build(mut self, api: Api) -> Vec<Candidate> {
        match (self.path_in(api.variable()), api) {
            (Some(file), _) => self.add(file, Origin::Variable(api.variable())),
            (None, Api::Driver) => self.add_driver_places(),
            (None, Api::Runtime) => self.add_runtime_places(),
        }
        self.list
    }

    fn add_driver_places(&mut self) {
        if self.windows {
            self.add("nvcuda.dll".into(), Origin::AlreadyLoaded);
            return self.add("nvcuda.dll".into(), Origin::SystemLoader);
        }
        self.add("libcuda.so.1".into(), Origin::AlreadyLoaded);
        self.add_mapped("libcuda.so*");
        let cached = self.in_loader_cache("libcuda.so*");
        // A toolkit's stub is called `libcuda.so`, so that name comes after `libcuda.so.1` anywhere.
        for name in ["libcuda.so.1", "libcuda.so"] {
            let start = self.list.len();
            for folder in self.library_path(name) {
                self.add(folder.join(name), Origin::Variable(LINUX.library_path));
            }
            for file in cached.iter().filter(|file| file.ends_with(name)) {
                self.add(file.clone(), Origin::SystemLoader);
            }
            self.add_by_name(name);
            for folder in DRIVER_FOLDERS {
                self.add(self.root.join(folder).join(name), Origin::UsualPlace);
            }
            if name == "libcuda.so" {
                // These folders were listed for the first name. Listing them again as "not found"
                // would double the error message, so only the files that exist are kept.
                let again = self.list.split_off(start).into_iter();
                self.list.extend(
                    again.filter(|next| next.path == Path::new(name) || exists(&next.path)),
                );
            }
        }
    }

    fn add_runtime_places(&mut self) {
        let layout = self.layout();
        // Python packages that bundle a runtime put a hash into its name, so the loader does not
        // know it by any usual name. The memory map shows it.
        self.add_mapped("libcudart*.so*");
        for name in layout.names {
            self.add(name.into(), Origin::AlreadyLoaded);
        }
        let in_conda = [layout.in_toolkit, layout.in_python].concat();
        for (variable, places) in [
            ("CUDA_PATH", layout.in_toolkit),
            ("CUDA_HOME", layout.in_toolkit),
            ("VIRTUAL_ENV", layout.in_python),
            ("CONDA_PREFIX", &in_conda),
        ] {
            if let Some(base) = self.path_in(variable) {
                self.add_runtimes(&base, places, Origin::Variable(variable));
            }
        }
        for folder in self.library_path(layout.file) {
            self.add_runtimes(&folder, &[""], Origin::Variable(layout.library_path));
        }
        for file in self.in_loader_cache(layout.file) {
            self.add(file, Origin::SystemLoader);
        }
        for name in layout.names {
            self.add_by_name(name);
        }
        if !self.windows {
            self.add_toolkits(self.root, "usr/local/cuda*");
            self.add_toolkits(self.root, "opt/cuda*");
        } else if let Some(base) = self.path_in("ProgramFiles") {
            self.add_toolkits(&base, "NVIDIA GPU Computing Toolkit/CUDA/v*");
        }
    }

    /// Adds the runtimes of the toolkits under `base` that match `pattern`.
    fn add_toolkits(&mut self, base: &Path, pattern: &str) {
        let places = self.layout().in_toolkit.iter();
        let places: Vec<_> = places.map(|place| format!("{pattern}/{place}")).collect();
        self.add_runtimes(base, &places, Origin::UsualPlace);
    }

    fn layout(&self) -> &'static RuntimeLayout {
        if self.windows { &WINDOWS } else { &LINUX }
    }

    /// The path in an environment variable. An empty path would lead to the current directory, so an
    /// empty variable counts as unset.
    fn path_in(&self, variable: &str) -> Option<PathBuf> {
        (self.variable)(variable)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    }

    /// The folders of the library path.
    ///
    /// `LD_LIBRARY_PATH=$UNSET:/lib` leaves an empty entry by accident, and the system's loader takes
    /// that for the current directory, where anyone's file may lie. So the `files` there are never
    /// opened, and are only listed as skipped.
    fn library_path(&mut self, files: &str) -> Vec<PathBuf> {
        let variable = self.layout().library_path;
        let Some(value) = self.path_in(variable) else {
            return Vec::new();
        };
        let (empty, folders): (Vec<_>, Vec<_>) =
            std::env::split_paths(&value).partition(|entry| entry.as_os_str().is_empty());
        if !empty.is_empty() && !folders.iter().any(|folder| folder == Path::new(".")) {
            for path in expand(Path::new("."), files) {
                let skipped = Some(Outcome::CurrentDirectory);
                self.list
                    .push(Candidate::new(path, Origin::Variable(variable), skipped));
            }
        }
        folders
    }

    fn in_loader_cache(&self, pattern: &str) -> Vec<PathBuf> {
        let cache = self.system_file("etc/ld.so.cache");
        with_file_name(listings::loader_cache_paths(&cache), pattern)
    }

    /// Adds the files in the process's memory map that match `pattern`.
    fn add_mapped(&mut self, pattern: &str) {
        let maps = self.system_file("proc/self/maps");
        let maps = String::from_utf8_lossy(&maps);
        for file in with_file_name(listings::mapped_files(&maps), pattern) {
            self.add(file, Origin::AlreadyLoaded);
        }
    }

    /// The contents of a file that only Linux has. It is empty if the file cannot be read.
    fn system_file(&self, path: &str) -> Vec<u8> {
        if self.windows {
            Vec::new()
        } else {
            fs::read(self.root.join(path)).unwrap_or_default()
        }
    }

    /// Adds a bare name for the system's loader to resolve, since only it knows the program's run path.
    ///
    /// The loader opens the first file of that name without our checks, and that file may crash or
    /// block it. So the name is left out if the loader would find a file that is listed already.
    fn add_by_name(&mut self, name: &str) {
        let found_by_name = |listed: &Candidate| {
            [Origin::Variable(LINUX.library_path), Origin::SystemLoader].contains(&listed.origin)
                && listed.path.ends_with(name)
                && exists(&listed.path)
        };
        if !self.list.iter().any(found_by_name) {
            self.add(name.into(), Origin::SystemLoader);
        }
    }

    /// Adds the runtimes in `places` under `base`, or an entry that tells the user there are none.
    fn add_runtimes(&mut self, base: &Path, places: &[impl AsRef<str>], origin: Origin) {
        let file = self.layout().file;
        let files: Vec<_> = places
            .iter()
            .flat_map(|place| expand(base, &format!("{}/{file}", place.as_ref())))
            .collect();
        if files.is_empty() {
            let path = base.join(places[0].as_ref()).join(file);
            self.list
                .push(Candidate::new(path, origin, Some(Outcome::NotFound)));
        }
        for file in files {
            self.add(file, origin);
        }
    }

    fn add(&mut self, path: PathBuf, origin: Origin) {
        let same = |listed: &Candidate| listed.path == path && listed.origin == origin;
        if !self.list.iter().any(same) {
            self.list.push(Candidate::new(path, origin, None));
        }
    }
}
