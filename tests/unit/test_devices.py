"""Unusable GPUs, exact float32, failed allocations and CPU quotas. No test needs a GPU."""

import os
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import backends
from backends import _loading
from backends._overrides import SharedOverride, override_environment
from common import networks
from common.config.run import RunConfig
from common.graph.weights import initialize_weights
from common.runtime import devices
from common.runtime.devices import resolve_runtime
from common.runtime.protocol import Runtime
from common.utils import hardware
from common.utils.errors import OutOfMemoryError, TercetError, translate_memory_errors
from recipes._cli.process import execute_command
from recipes._distributed import _plan_replicas

UNALLOCATABLE_SIZE = 1 << 58


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(devices.log, "warning", (messages := []).append)
    return messages


def create_stub_backend(gpu_count, errors=()):
    """Returns a backend whose `probe_gpu(gpu)` raises `errors[gpu]`, and records its calls in `probed`."""

    def probe_gpu(gpu):
        stub.probed.append(gpu)
        if gpu in errors:
            raise RuntimeError(errors[gpu])

    stub = SimpleNamespace(probed=[], probe_gpu=probe_gpu, count_gpus=lambda: gpu_count, get_version=lambda: "Stub")
    stub.get_bf16_support = lambda gpu: "none"
    return stub


def test_resolve_runtime_listed_gpu_that_cannot_start_uses_cpu_or_raises(backend, monkeypatch, warnings):
    monkeypatch.setattr(backend, "count_gpus", lambda: 100)
    assert resolve_runtime(backend, "auto", gpu=99) == Runtime(None)
    assert "cannot use GPU 99: " in warnings[0]
    with pytest.raises(TercetError, match=r"cannot use GPU 99: .*--device cpu"):
        resolve_runtime(backend, "gpu", gpu=99)


@pytest.mark.parametrize("cause", ["driver is too old", "no kernel image", "device is busy", "out of memory"])
def test_plan_replicas_unusable_gpu_warns_once_and_uses_cpu(cause, warnings):
    count, get_runtime = _plan_replicas(RunConfig(gpu=(0, 1)), create_stub_backend(2, {0: f"{cause}\nframe #0"}))
    assert (count, get_runtime(0)) == (1, Runtime(None))
    assert warnings == [f"Stub cannot use GPU 0: {cause}. This runs on the CPU."]


def test_plan_replicas_worker_opens_only_its_own_gpu(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    count, get_runtime = _plan_replicas(RunConfig(gpu=(2, 3)), stub := create_stub_backend(4))
    assert (count, get_runtime(1), stub.probed) == (2, Runtime(3), [3])


def test_resolve_runtime_failing_gpu_count_uses_cpu(warnings):
    stub = create_stub_backend(0)
    stub.count_gpus = lambda: 1 / 0
    assert resolve_runtime(stub) == Runtime(None)
    assert "cannot list the GPUs: division by zero" in warnings[0]


@pytest.mark.parametrize("has_gpu", [False, True])
def test_resolve_runtime_unlisted_gpu_warns_only_if_present(has_gpu, monkeypatch, warnings):
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: has_gpu)
    assert (resolve_runtime(create_stub_backend(0)), len(warnings)) == (Runtime(None), has_gpu)


@pytest.mark.needs("tf")
def test_tf_initialize_cpu_busy_gpu_is_hidden(monkeypatch):
    engine = backends.load("tf")

    def fail():
        raise engine.tf.errors.InternalError(None, None, "cudaSetDevice() on GPU:0 failed")

    calls = []
    monkeypatch.setattr(engine.tf.config, "list_logical_devices", fail)
    monkeypatch.setattr(engine.tf.config, "set_visible_devices", lambda *arguments: calls.append(arguments))
    assert (engine._get_device(Runtime()), calls) == ("/CPU:0", [([], "GPU")])


def predict_with_observer(engine, monkeypatch, observe):
    """Returns what `observe` returns during a predictor's forward pass."""
    observed, call = [], engine.Network.__call__
    monkeypatch.setattr(engine.Network, "__call__", lambda *xs: observed.append(observe()) or call(*xs))
    graph = networks.build_backbone("mlp", (2,))
    weights = initialize_weights(graph, 0)
    engine.create_predictor(graph, weights, Runtime())(np.ones((1, 2), np.float32))
    return observed[0]


@pytest.mark.needs("torch")
@pytest.mark.parametrize("api", ["old", "new"])
def test_torch_predictor_reduced_precision_is_overridden_and_restored(api, monkeypatch, request):
    engine = backends.load("torch")
    torch, settings = engine.torch, engine.torch.backends
    has_new_api = hasattr(settings, "fp32_precision")
    monkeypatch.setattr(settings.cudnn, "deterministic", True)
    if api == "new" and has_new_api:
        request.addfinalizer(lambda: setattr(settings, "fp32_precision", "none"))
        settings.fp32_precision = "tf32"
    else:
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        torch.set_float32_matmul_precision("medium")

    def get_settings():
        if has_new_api:
            owners = (settings.cuda.matmul, settings.cudnn.conv, settings.cudnn.rnn, settings.mkldnn.matmul)
            precisions = [owner.fp32_precision for owner in owners]
        else:
            precisions = [settings.cudnn.allow_tf32, torch.get_float32_matmul_precision()]
        return precisions, settings.cudnn.deterministic, settings.cudnn.benchmark, torch.is_autocast_enabled("cpu")

    with torch.autocast("cpu"):
        before = get_settings()
        exact = ["ieee"] * 4 if has_new_api else [False, "highest"]
        assert predict_with_observer(engine, monkeypatch, get_settings) == (exact, True, False, False)
        assert get_settings() == before


@pytest.mark.needs("tf")
def test_tf_predictor_tf32_is_overridden_and_restored(monkeypatch):
    engine = backends.load("tf")
    is_enabled = engine.tf.config.experimental.tensor_float_32_execution_enabled
    assert (is_enabled(), predict_with_observer(engine, monkeypatch, is_enabled), is_enabled()) == (True, False, True)


@pytest.mark.needs("mxnet")
def test_mxnet_gpu_call_tf32_variable_is_overridden_and_restored(monkeypatch):
    engine = backends.load("mxnet")
    monkeypatch.setenv(hardware.TF32_VARIABLE, "1")
    with engine.devices.use_exact_float32(engine.mx.gpu(0)):
        assert os.environ[hardware.TF32_VARIABLE] == "0"
    assert os.environ[hardware.TF32_VARIABLE] == "1"


def test_shared_override_overlapping_users_restores_after_last():
    override = SharedOverride(lambda: override_environment({"TERCET_TEST": "1"}))
    with override:
        with override:
            pass
        assert os.environ["TERCET_TEST"] == "1"
    assert "TERCET_TEST" not in os.environ


def test_translate_memory_errors_framework_allocation_raises(backend, backend_name):
    def allocate():
        if backend_name == "mxnet":  # an array has fewer than 2**31 elements, which may fit
            raise backend.mx.MXNetError("Traceback (most recent call last):\nMXNetError: Failed to allocate CPU Memory")
        if backend_name == "tf":  # its allocator retries for 10 s
            raise backend.tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor with shape[8]")
        backend.torch.ones(UNALLOCATABLE_SIZE)

    with pytest.raises(OutOfMemoryError, match=r"^Out of memory .*Lower --batch-size"), translate_memory_errors():
        allocate()


@pytest.mark.parametrize(
    "allocate",
    [lambda: np.empty(UNALLOCATABLE_SIZE), lambda: cv2.resize(np.zeros((1, 1), np.uint8), (2**30, 2**28))],
)
def test_execute_command_host_allocation_exits_with_message(allocate, capsys):
    assert execute_command(lambda _: allocate(), []) == 2
    assert capsys.readouterr().err.startswith("error: Out of memory (")


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Graph execution error:\n\nOOM when allocating tensor with shape[8] on /device:GPU:0 by allocator GPU_0_bfc",
        "Traceback (most recent call last):\nMXNetError: cudaMalloc retry failed: out of memory",
    ],
)
def test_translate_memory_errors_gpu_allocation_names_gpu(message):
    with pytest.raises(OutOfMemoryError, match=r"^Out of GPU memory .*--device cpu"), translate_memory_errors():
        raise RuntimeError(message)


@pytest.mark.parametrize("error", [RuntimeError("shape mismatch"), KeyError("out of memory"), TercetError("x")])
def test_translate_memory_errors_other_error_is_unchanged(error):
    with pytest.raises(type(error)) as raised, translate_memory_errors():
        raise error
    assert raised.value is error


@pytest.mark.parametrize(
    "files",
    [{"cpu.max": "50000 100000"}, {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}],
)
def test_get_cpu_count_cgroup_quota_is_respected(files, monkeypatch, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def redirect(function):
        return lambda path, *xs, **kwargs: function(str(path).replace("/sys/fs/cgroup", str(tmp_path)), *xs, **kwargs)

    hardware.get_cpu_count()  # imports joblib before `open` is replaced
    with monkeypatch.context() as patch:
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os.path, "exists", redirect(os.path.exists))
        patch.setattr("builtins.open", redirect(open))
        assert hardware.get_cpu_count.__wrapped__() == 1


def test_load_engine_first_import_limits_threads_to_quota(backend, backend_name, monkeypatch):
    monkeypatch.setattr(_loading, "get_cpu_quota", lambda: 3)
    monkeypatch.setattr(backend, "limit_threads", (counts := []).append)
    backends.load(backend_name)
    monkeypatch.setitem(_loading._FRAMEWORKS, backend_name, "not_imported")
    backends.load(backend_name)
    assert counts == [3]
