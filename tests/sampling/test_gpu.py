"""What only the GPU route has. test_meaning.py holds its kernels to the contract."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import seqloom as sl

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
OPTIONS = {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.5, "window": 4, "seed": 0}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 3


@pytest.fixture
def compiled_for_sm_90(monkeypatch):
    """Make each launch compile its kernel, as it would on an H100, and run nothing."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    card = SimpleNamespace(
        get_current_device=lambda: "sm_90",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    binaries, run = {}, triton.JITFunction.run

    def build(kernel, *arguments, **options):
        binaries[kernel.__name__] = run(kernel, *arguments, **{**options, "warmup": True})

    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.JITFunction, "run", build)
    monkeypatch.setattr("seqloom.sampling.sampler._has_kernels", lambda logits: True)
    return binaries


def test_every_kernel_compiles_for_sm_90(compiled_for_sm_90):
    logits = torch.zeros(2, 128_256, dtype=torch.bfloat16)
    sl.Sampler(top_p=0.9, bias={1: 2}).draw(logits, 3, allowed=np.ones(4008, np.int32))
    # Triton makes a constant of each argument that is 1.
    sl.Sampler(**OPTIONS).filter(torch.zeros(1, 1), history=[0], allowed=[True])
    assert set(compiled_for_sm_90) == {"patch", "scan", "finish", "score"}
    for binary in compiled_for_sm_90.values():
        assert ".target sm_90" in binary.asm["ptx"]
        assert binary.asm["cubin"]


def test_a_seed_gives_the_tokens_of_the_cpu(gpu):
    logits, here, there = noise(2, 700).bfloat16(), sl.Sampler(**OPTIONS), sl.Sampler(**OPTIONS)
    for _ in range(min(gpu.most_steps, 50)):
        assert there(gpu.put(logits)).tolist() == here(logits.float().numpy()).tolist()
    assert there.state_dict() == here.state_dict()


def test_the_size_of_a_scan_changes_nothing(gpu, monkeypatch):
    logits = gpu.put(noise(1, 5000))
    expected = sl.Sampler(seed=0).draw(logits)
    monkeypatch.setattr("seqloom.sampling.gpu.launch.MANY_GROUPS", 1)
    assert all(map(torch.equal, sl.Sampler(seed=0).draw(logits), expected))


@pytest.mark.parametrize("cuts", [{"top_p": 0.9}, {"top_k": 1700, "top_p": 0.95}])
def test_the_size_of_a_tile_changes_nothing(gpu, monkeypatch, cuts):
    from seqloom.sampling.gpu.launch import LONG_LISTS

    logits = gpu.put(noise(1, 2500).div(9).bfloat16())
    expected = sl.Sampler(**cuts).filter(logits.cpu().float().numpy()) > -np.inf
    for small_k in (0, np.inf):  # with lists that shrink over several turns, and that do not
        monkeypatch.setattr("seqloom.sampling.gpu.launch.SMALL_K", small_k)
        monkeypatch.setitem(LONG_LISTS, "tile", 1024)
        assert np.array_equal(gpu.get(sl.Sampler(**cuts).filter(logits)) > -np.inf, expected)


def test_a_failed_row_does_not_advance(gpu):
    sampler = sl.Sampler(**OPTIONS)
    assert sampler(gpu.put([[0, -np.inf], [np.nan, 0]])).tolist() == [0, -1]
    state = sampler.state_dict()
    assert (state["history"], [stream[2] for stream in state["streams"]]) == ([[0], []], [1, 0])


def test_the_state_methods_keep_the_memory_that_a_graph_would_hold(gpu):
    sampler = sl.Sampler(**{**OPTIONS, "window": 1000})
    sampler(gpu.put(noise(2, 9)))
    held, saved = dict(sampler._on_device._tensors), sampler.state_dict()
    sampler.reseed(1)
    sampler.reset([[1, 2], [3]])
    sampler.select([1, 0])
    sampler.load_state_dict(saved)
    assert all(sampler._on_device._tensors[name] is tensor for name, tensor in held.items())


def test_without_triton_a_gpu_tensor_goes_through_the_host(monkeypatch):
    class Elsewhere(torch.Tensor):
        is_cpu, is_cuda = False, True

    monkeypatch.setattr("seqloom.sampling.sampler._has_triton", lambda: False)
    logits = noise(3, 99)
    expected = sl.Sampler(**OPTIONS).draw(logits, 2)
    assert all(
        map(torch.equal, sl.Sampler(**OPTIONS).draw(logits.as_subclass(Elsewhere), 2), expected)
    )


@needs_cuda
def test_a_call_makes_no_host_sync():
    logits, sampler = noise(4, 32_000).cuda(), sl.Sampler(repetition_penalty=1.1)
    sampler.draw(logits, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens = [sampler.draw(logits, 2).tokens for _ in range(600)]  # the history grows
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(tokens).T.tolist() == [row[1:] for row in sampler.state_dict()["history"]]


@needs_cuda
def test_a_graph_replays_as_calls_do_even_after_a_reseed():
    logits, sampler = noise(4, 32_000).bfloat16().cuda(), sl.Sampler(**OPTIONS)
    expected = [sampler(logits).tolist() for _ in range(9)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = sampler(logits)
    sampler.reseed(0)
    for step in expected:
        graph.replay()
        assert tokens.tolist() == step
