//! The search order on fixture trees, and the parsers on generated input.

use super::*;

/// The existing candidates, relative to a tree of `files`. A `@` in a variable stands for its root.
fn found(api: Api, windows: bool, files: &[&str], variables: &[(&str, &str)]) -> Vec<String> {
    let tree = tempfile::tempdir().unwrap();
    let root = tree.path();
    for file in files {
        fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        fs::write(root.join(file), "").unwrap();
    }
    let variable = |name: &str| {
        let (_, value) = variables.iter().find(|(key, _)| *key == name)?;
        Some(value.replace('@', root.to_str().unwrap()).into())
    };
    let list = CandidateList {
        root,
        variable: &variable,
        windows,
        list: Vec::new(),
    }
    .build(api);
    let existing = list.iter().filter(|candidate| exists(&candidate.path));
    existing
        .map(|candidate| {
            candidate
                .path
                .strip_prefix(root)
                .unwrap()
                .to_str()
                .unwrap()
                .replace('\\', "/")
        })
        .collect()
}

#[test]
fn the_versioned_driver_comes_before_the_bare_name_anywhere() {
    let files = [
        "path/libcuda.so.1",
        "usr/lib/wsl/lib/libcuda.so.1",
        "run/opengl-driver/lib/libcuda.so.1",
        "usr/lib/aarch64-linux-gnu/tegra/libcuda.so.1",
        "usr/local/nvidia/lib64/libcuda.so.1",
        "path/libcuda.so",
        "usr/lib64/libcuda.so",
    ];
    assert_eq!(
        found(Api::Driver, false, &files, &[("LD_LIBRARY_PATH", "@/path")]),
        files
    );
}

#[test]
fn runtimes_come_in_the_documented_order() {
    let files = [
        "cuda-path/lib64/libcudart.so.12",
        "cuda-home/targets/sbsa-linux/lib/libcudart.so.13",
        "venv/lib/python3.12/site-packages/nvidia/cu13/lib/libcudart.so.13",
        "venv/lib/python3.12/site-packages/nvidia/cuda_runtime/lib/libcudart.so.11.0",
        "conda/lib/libcudart.so.12",
        "conda/lib/python3.9/site-packages/nvidia/cu13/lib/libcudart.so.13",
        "path/libcudart.so.14",
        "usr/local/cuda-12.4/lib64/libcudart.so.12",
        "opt/cuda/lib64/libcudart.so",
    ];
    let variables = [
        ("CUDA_PATH", "@/cuda-path"),
        ("CUDA_HOME", "@/cuda-home"),
        ("VIRTUAL_ENV", "@/venv"),
        ("CONDA_PREFIX", "@/conda"),
        ("LD_LIBRARY_PATH", "@/path"),
    ];
    let tree = [
        &files[..],
        &["path/libcudart_static.a", "path/libcuda.so.1"],
    ]
    .concat();
    assert_eq!(found(Api::Runtime, false, &tree, &variables), files);
}

#[test]
fn windows_runtimes_are_found_in_toolkits_and_both_wheel_layouts() {
    let files = [
        "toolkit/bin/x64/cudart64_13.dll",
        "venv/Lib/site-packages/nvidia/cuda_runtime/bin/cudart64_110.dll",
        "venv/Lib/site-packages/nvidia/cu13/bin/x86_64/cudart64_13.dll",
        "conda/Library/bin/cudart64_12.dll",
        "path/cudart64_12.dll",
        "programs/NVIDIA GPU Computing Toolkit/CUDA/v12.4/bin/cudart64_12.dll",
    ];
    let variables = [
        ("CUDA_PATH", "@/toolkit"),
        ("VIRTUAL_ENV", "@/venv"),
        ("CONDA_PREFIX", "@/conda"),
        ("PATH", "@/path"),
        ("ProgramFiles", "@/programs"),
    ];
    assert_eq!(found(Api::Runtime, true, &files, &variables), files);
    assert!(found(Api::Driver, true, &["path/nvcuda.dll"], &variables).is_empty());
}

#[test]
fn empty_variables_lead_nowhere() {
    for api in [Api::Driver, Api::Runtime] {
        let list = |value: Option<&str>| {
            let variable = |_: &str| value.map(OsString::from);
            let machine = CandidateList {
                root: Path::new("/"),
                variable: &variable,
                windows: false,
                list: Vec::new(),
            };
            format!("{:?}", machine.build(api))
        };
        assert_eq!(list(Some("")), list(None));
    }
}

fn loader_cache(paths: &[String]) -> Vec<u8> {
    let mut file = b"glibc-ld.so.cache1.1".to_vec();
    file.extend((paths.len() as u32).to_le_bytes());
    file.resize(48 + 24 * paths.len(), 0);
    // Strings in reverse, so that only the table gives the order.
    for (index, path) in paths.iter().enumerate().rev() {
        let offset = (file.len() as u32).to_le_bytes();
        file[48 + 24 * index + 8..][..4].copy_from_slice(&offset);
        file.extend(path.bytes().chain([0]));
    }
    file
}

#[test]
fn the_loader_cache_reads_back_and_damage_invents_nothing() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let paths: Vec<_> = (0..random.usize(..8))
            .map(|_| format!("/é {}", random.u32(..)))
            .collect();
        let mut file = vec![7; random.usize(..3) * 12];
        file.extend(loader_cache(&paths));
        assert_eq!(listings::loader_cache_paths(&file), paths);

        file.truncate(random.usize(1..=file.len()));
        assert!(
            listings::loader_cache_paths(&file)
                .iter()
                .all(|path| paths.iter().any(|known| known == path))
        );
        let damaged = random.usize(..file.len());
        file[damaged] = random.u8(..);
        assert!(listings::loader_cache_paths(&file).len() <= paths.len());
    }
}

#[test]
fn cached_drivers_keep_the_loaders_order() {
    let tree = tempfile::tempdir().unwrap();
    let paths = [
        "/compat/libcuda.so.1",
        "/lib/libcudart.so.12",
        "/lib/libcuda.so.1",
    ];
    fs::create_dir(tree.path().join("etc")).unwrap();
    fs::write(
        tree.path().join("etc/ld.so.cache"),
        loader_cache(&paths.map(String::from)),
    )
    .unwrap();
    let machine = CandidateList {
        root: tree.path(),
        variable: &|_| None,
        windows: false,
        list: Vec::new(),
    };
    let list = machine.build(Api::Driver);
    let from_loader = list
        .iter()
        .filter(|candidate| candidate.origin == Origin::SystemLoader);
    let from_loader: Vec<_> = from_loader
        .map(|candidate| candidate.path.to_str().unwrap())
        .collect();
    assert_eq!(
        from_loader,
        [paths[0], paths[2], "libcuda.so.1", "libcuda.so"]
    );
}

#[test]
fn mapped_files_keep_their_spaces() {
    let maps = "1-2 r--p 0 08:01 5   /a b/libcudart-9f.so.12\n2-3 r-xp 0 08:01 5   /a b/libcudart-9f.so.12\n\
                3-4 rw-p 0 00:00 0\n4-5 rw-p 0 00:00 0   [heap]\n";
    assert_eq!(listings::mapped_files(maps), ["/a b/libcudart-9f.so.12"]);
}

#[test]
fn a_damaged_line_of_the_memory_map_hides_no_later_file() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..500 {
        let line = "1-2 r--p 0 08:01 5   /é/a b (deleted)".chars();
        let damaged: String = line.filter(|_| random.u8(..4) > 0).collect();
        let maps = format!("{damaged}\n2-3 r-xp 0 08:01 6   /lib/libcuda.so.1\n");
        let files = listings::mapped_files(&maps);
        assert_eq!(files.last(), Some(&"/lib/libcuda.so.1"));
        assert_eq!(files.len(), 1 + usize::from(damaged.contains('/')));
    }
}

#[test]
fn a_star_matches_any_text_and_nothing_else_does() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut word = || -> String {
        (0..random.usize(..4))
            .map(|_| ['a', 'é', '.'][random.usize(..3)])
            .collect()
    };
    for _ in 0..2000 {
        let [a, b, c, x, y] = std::array::from_fn(|_| word());
        assert!(glob::matches(
            &format!("{a}*{b}*{c}"),
            &format!("{a}{x}{b}{y}{c}")
        ));
        let fits = x.strip_prefix(&a).is_some_and(|rest| rest.ends_with(&b));
        assert_eq!(
            glob::matches(&format!("{a}*{b}"), &x),
            fits,
            "{a}*{b} on {x}"
        );
    }
}
