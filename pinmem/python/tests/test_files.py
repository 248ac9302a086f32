import json
import logging
import os
import time
import weakref

import pytest
import safetensors.torch
import torch
from raw import ON_GPU, OnGpu, cu, python
from tqdm import tqdm

import pinmem
from pinmem.torch import load_file, save_async, save_file
from pinmem.torch._format import TO_FORMAT

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def bits(tensor):
    flat = (
        tensor.detach().reshape(-1) if tensor.itemsize > 1 else tensor.view(torch.uint8).reshape(-1)
    )
    return tensor.dtype, tensor.shape, flat.contiguous().view(torch.uint8).cpu().tolist()


def assert_same(found, expected):
    assert {k: bits(v) for k, v in found.items()} == {k: bits(v) for k, v in expected.items()}


def every_kind(device):
    torch.manual_seed(0)
    tensors = {
        str(dtype): torch.randint(2, (3, 2 * dtype.itemsize), dtype=torch.uint8)
        .to(device)
        .view(dtype)
        for dtype in TO_FORMAT
    }
    shapes = {"scalar": (), "empty": (0, 3), 'large "é"': (300, 301)}
    return tensors | {name: torch.randn(shape, device=device) for name, shape in shapes.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("device", DEVICES)
def test_each_library_reads_the_others_file(path, device):
    tensors = every_kind(device)
    save_file(tensors, path, {"run": "7"})
    assert_same(safetensors.torch.load_file(path), tensors)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"run": "7", "format": "pt"}
    safetensors.torch.save_file(tensors, path)
    loaded = load_file(str(path), device)
    assert_same(loaded, tensors)
    assert {it.device.type for it in loaded.values()} == {device}


@pytest.mark.parametrize("device", DEVICES)
def test_views_parameters_and_tied_weights_are_saved_by_their_values(path, device):
    weight = torch.nn.Parameter(torch.randn(4, 6, device=device))
    values = torch.randn(3, dtype=torch.complex64, device=device)
    tensors = {
        "a": weight,
        "tied": weight,
        "t": weight.T,
        "conj": values.conj(),
        "host": torch.ones(2),
    }
    save_file(tensors, path)
    assert_same(load_file(path), tensors | {"conj": values.conj().resolve_conj()})


@pytest.mark.parametrize("device", DEVICES)
def test_shards_folders_names_slices_and_existing_tensors(tmp_path, device):
    tensors = {name: torch.randn(6, 8, 5).bfloat16() for name in "abcd"}
    save_file(tensors, tmp_path / "model.safetensors.index.json", shards=3)
    assert len(list(tmp_path.glob("*-of-00003.safetensors"))) == 3
    slices = {"a": slice(-2, None), "b": (slice(None), slice(2, 99)), "c": [slice(4, 1)]}
    expected = {"a": tensors["a"][-2:], "b": tensors["b"][:, 2:], "c": tensors["c"][4:1]}
    assert_same(load_file(tmp_path, device, names="a b c".split(), slices=slices), expected)

    own = torch.nn.Parameter(torch.zeros(6, 8, 5, dtype=torch.bfloat16, device=device))
    into = {"d": own, "tied to d": own.detach(), "a": torch.zeros(2, 8, 5, dtype=torch.bfloat16)}
    loaded = load_file(tmp_path, into=into, slices={"a": slices["a"]})
    assert loaded["d"] is own
    assert_same(loaded, {"d": tensors["d"], "tied to d": tensors["d"], "a": expected["a"]})


@pytest.mark.parametrize("device", DEVICES)
def test_loaded_tensors_are_freed_one_by_one(path, device):
    def held():
        if device == "cuda":
            return torch.cuda.memory_allocated()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")

    save_file({name: torch.ones(8 << 20) for name in "abc"}, path, sync=False)
    loaded = load_file(path, device)
    before = held()
    del loaded["b"]
    assert before - held() > 30 << 20
    assert all(it.min() == 1 for it in loaded.values())


@pytest.mark.parametrize(
    "options, words",
    [
        ({"names": ["b"]}, "no tensor 'b'"),
        ({"slices": {"b": slice(1)}}, "no tensor 'b'"),
        ({"into": {"b": torch.zeros(1)}}, "no tensor 'b'"),
        ({"into": {"a": torch.zeros(3, 2)}}, r"\[2, 3\] in the file"),
        ({"into": {"a": torch.zeros(2, 3).int()}}, "int32"),
        ({"into": {"a": torch.zeros(2, 3, device="meta")}}, "tensor 'a' cannot be used"),
        ({"slices": {"a": slice(0, 2, 2)}}, "no steps"),
        ({"slices": {"a": [slice(None)] * 3}}, "up to 2"),
        ({"device": "meta"}, "not to meta"),
    ],
)
def test_a_bad_load_says_why(path, options, words):
    save_file({"a": torch.ones(2, 3)}, path)
    with pytest.raises(ValueError, match=words):
        load_file(path, **options)


def test_bad_files_and_bad_saves_raise_ordinary_exceptions(path):
    with pytest.raises(FileNotFoundError, match="model.safetensors"):
        load_file(path)
    for save in (save_file, save_async):
        with pytest.raises(FileNotFoundError):
            save({}, path / "below")
        for tensors in (
            {"a": 1},
            {"a": torch.ones(1).cdouble()},
            {"a": torch.eye(2).to_sparse()},
            [],
        ):
            with pytest.raises(ValueError):
                save(tensors, path)
        with pytest.raises(ValueError, match="strings"):
            save({}, path, {"step": 1})
        with pytest.raises(ValueError, match="shards=N"):
            save({}, path, shards=2)
    save_file({"a": torch.ones(9)}, path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="model.safetensors"):
        load_file(path)


def test_progress_adds_up_to_the_tensors_bytes(tmp_path):
    tensors = {str(it): torch.ones(1000 + it) for it in range(70)}
    with tqdm(disable=False, file=open(os.devnull, "w")) as bar:
        save_file(tensors, tmp_path / "m.safetensors.index.json", shards=40, progress=bar.update)
        load_file(tmp_path / "m.safetensors.index.json", progress=bar.update)
        assert bar.n == 2 * sum(it.nbytes for it in tensors.values())


@pytest.mark.simulator
@pytest.mark.parametrize("work", ["save", "load", "load without CUDA"])
def test_ctrl_c_ends_the_work_early_and_the_next_call_works(path, work):
    # The file is sparse and the tensor untouched, so only what is moved takes room.
    size = 8 << 30
    header = json.dumps({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\1")
    ended = python(
        """
        import os, signal, sys, torch, pinmem.torch as files
        work, path, size = sys.argv[1:]
        tensors = {"a": torch.empty(int(size), dtype=torch.uint8)}
        if work != "load without CUDA":
            files.empty(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            files.save_file(tensors, path) if work == "save" else files.load_file(path, into=tensors)
        except KeyboardInterrupt:
            files.empty(1)
            last_byte = files.load_file(path, slices={"a": slice(-1, None)})["a"]
            print(int(tensors["a"][-1]), int(last_byte), os.listdir(os.path.dirname(path)))
    """,
        work,
        path,
        size,
    )
    assert (ended.returncode, ended.stdout) == (0, "0 1 ['model.safetensors']\n"), ended


@pytest.mark.parametrize("device", DEVICES)
def test_save_async_saves_what_the_tensors_were_and_lets_go_of_them(tmp_path, device):
    weight, futures = torch.zeros(64 << 20 if ON_GPU else 1000, device=device), []
    for step in range(3):
        futures.append(
            save_async({"w": weight, "step": torch.tensor(step)}, tmp_path / f"{step}", sync=False)
        )
        weight += 1
    alive = weakref.ref(weight.untyped_storage())
    del weight
    for step, future in enumerate(futures):
        assert future.result() is None
        loaded = load_file(tmp_path / f"{step}")
        assert loaded["step"] == step and (loaded["w"] == step).all()
    assert alive() is None
    pinmem.free_caches()


@pytest.mark.gpu
def test_save_async_on_a_side_stream_follows_the_current_one(path):
    weight, side = torch.zeros(64 << 20, device="cuda"), torch.cuda.Stream()
    save_async({"w": weight}, path, sync=False).result()
    torch.cuda._sleep(400_000_000)
    weight += 1
    saving = save_async({"w": weight}, path, sync=False, stream=side)
    torch.cuda.current_stream().wait_stream(side)
    weight += 1
    saving.result()
    assert (load_file(path)["w"] == 1).all()


def test_a_failed_save_async_is_logged_and_the_next_works(path, caplog):
    path.mkdir()
    with caplog.at_level(logging.ERROR), pytest.raises((OSError, ValueError)):
        save_async({"a": torch.ones(1)}, path).result()
    assert "model.safetensors" in caplog.text
    path.rmdir()
    save_async({"a": torch.ones(1)}, path).result()


def test_python_waits_for_save_async_at_exit_even_after_a_change_of_folder(path):
    ended = python(
        """
        import atexit, os, sys, torch, pinmem.torch
        os.chdir(sys.argv[1])
        pinmem.torch.save_async({"a": torch.ones(8 << 20)}, "model.safetensors")
        atexit.register(pinmem.torch.save_async, {"a": torch.ones(1)}, sys.argv[1] + "/last")
        os.chdir("/")
    """,
        path.parent,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert load_file(path)["a"].min() == load_file(path.with_name("last"))["a"] == 1


@pytest.mark.simulator
def test_transformers_and_pinmem_read_each_others_copy_of_a_public_model(tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    theirs = AutoModel.from_pretrained(name)
    published = load_file(hf_hub_download(name, "model.safetensors"))
    assert all(torch.equal(published[key], it) for key, it in theirs.state_dict().items())

    theirs.config.save_pretrained(tmp_path)
    save_file(theirs.state_dict(), tmp_path / "model.safetensors.index.json", shards=3)
    assert (
        len(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]) > 99
    )
    ours = AutoModel.from_config(theirs.config).eval()
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="50MB")
    load_file(tmp_path / "theirs", into=ours.state_dict())
    tokens = torch.arange(100, 120)[None]
    for model in (ours, AutoModel.from_pretrained(tmp_path)):
        assert torch.equal(model(tokens).last_hidden_state, theirs(tokens).last_hidden_state)


@pytest.mark.parametrize("work", [save_file, save_async, load_file])
def test_files_follow_the_streams_work_on_pinned_tensors(path, work):
    host = pinmem.torch.empty(32 << 20, dtype=torch.uint8)
    save_file({"a": host + 1}, path, sync=False)
    sevens = OnGpu((host + 7).numpy())
    cu("cuMemcpyDtoHAsync_v2", host.data_ptr(), sevens.address, host.nbytes, 0)
    if work is load_file:
        load_file(path, into={"a": host})
    else:
        work({"a": host}, path, sync=False)
    pinmem.free_caches()
    cu("cuCtxSynchronize")
    assert (host == (1 if work is load_file else 7)).all()
    assert torch.equal(load_file(path)["a"], host)


def test_a_save_lands_after_an_earlier_save_async(path):
    reports = []
    saving = save_async(
        {"a": torch.zeros(9)}, path, progress=lambda _: reports.append(time.sleep(0.2))
    )
    save_file({"a": torch.ones(1)}, path)
    assert reports and saving.result() is None
    assert load_file(path)["a"].tolist() == [1]


def test_signal_handlers_callbacks_and_a_lack_of_threads_neither_hang_nor_mix_saves(tmp_path):
    ended = python(
        """
        import os, random, signal, sys, threading, torch, pinmem, pinmem.torch as files
        os.chdir(sys.argv[1])
        def save(name, **options):
            return files.save_async({name: torch.ones(9)}, name, sync=False, **options)
        save("callback", progress=lambda _: pinmem.free_caches()).result()
        signal.signal(signal.SIGALRM, lambda *_: save("handler").result())
        for _ in range(100):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
            save("loop").result()
        threading.stack_size(1 << 46)
        save("threadless").result()
        threading.stack_size(0)
        save("last").result()
        pinmem.free_caches()
        assert all(list(files.load_file(it)) == [it] for it in os.listdir()), os.listdir()
    """,
        tmp_path,
    )
    assert ended.returncode == 0, ended


def test_python_exits_quietly_while_a_daemon_thread_is_in_a_callback(path):
    # PyTorch itself can crash when a daemon thread is ended, so this does without it.
    save_file({"a": torch.ones(9)}, path)
    ended = python(
        """
        import sys, threading, time, numpy, pinmem
        inside = threading.Event()
        def progress(_):
            inside.set()
            for _ in range(100):
                time.sleep(0.002)
        def loads():
            while True:
                wanted = [("a", [], numpy.zeros(9, "float32").__dlpack__())]
                pinmem._native.Checkpoint(sys.argv[1]).load(wanted, (1, None), progress)
        threading.Thread(target=loads, daemon=True).start()
        inside.wait()
    """,
        path,
    )
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_in_channels_last_resumes_and_autograd_sees_the_change(path, device):
    def model():
        layers = torch.nn.Sequential(torch.nn.Conv2d(8, 4, 1), torch.nn.Conv2d(4, 4, 3))
        return layers.to(device, memory_format=torch.channels_last)

    saved, resumed = model(), model()
    stale = (resumed[0].weight * resumed[0].weight).sum()
    save_file(saved.state_dict(), path)
    load_file(path, into=resumed.state_dict())
    assert_same(resumed.state_dict(), saved.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_load_to_the_host_needs_no_gpu_and_works_in_a_forked_worker(path):
    save_file(every_kind("cpu"), path)
    program = """
        import os, sys, torch, safetensors.torch, pinmem.torch as files
        if sys.argv[2] == "forked" and files.empty(1).numel() and os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        expected, reports = safetensors.torch.load_file(sys.argv[1]), []
        slices = {name: (slice(1, None), slice(1)) for name in expected if "float" in name}
        found = files.load_file(sys.argv[1], slices=slices, progress=reports.append)
        for name, tensor in expected.items():
            view = lambda it: it.view(torch.uint8) if it.itemsize == 1 else it
            assert view(found[name]).tolist() == view(tensor)[slices.get(name, ())].tolist(), name
        assert sum(reports) == sum(it.nbytes for it in found.values())
    """
    for ended in (
        python(program, path, "alone", CUDA_SYS_DRIVER_LIB="/none"),
        python(program, path, "forked"),
    ):
        assert ended.returncode == 0, ended


def test_slices_of_paired_small_floats_count_as_pytorch_does(path):
    pairs = torch.arange(12, dtype=torch.uint8).reshape(3, 4)
    save_file({"a": pairs.view(torch.float4_e2m1fn_x2)}, path)
    found = load_file(path, slices={"a": (slice(1, 3), slice(1, 3))})["a"]
    assert torch.equal(found.view(torch.uint8), pairs[1:3, 1:3])
