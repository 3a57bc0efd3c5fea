"""What libraries ask of CUDA's own tools, as they start or while they report an error."""

import pytest

from .test_as_cuda import run_as_cuda

pytestmark = pytest.mark.slow


def test_questions_are_answered_and_tuning_is_accepted(tmp_path):
    code = """
        import pickle, remotedev
        torch._C._has_mps = True  # As in a Mac's wheel.
        torch.manual_seed(0)
        assert "remotedev" in torch.__config__.show()
        assert torch.cuda.nccl.version() == (0, 0, 0)
        assert torch.cuda.get_device_properties(0).warp_size == 32

        torch.cuda.memory._record_memory_history(max_entries=10)
        assert torch._C._cuda_isHistoryEnabled()
        x = torch.ones(1000, device="cuda")
        torch.cuda.memory._dump_snapshot(path := sys.argv[1])
        assert pickle.load(open(path, "rb"))["segments"] == []
        torch.cuda.memory._record_memory_history(None)
        assert torch.cuda.memory_stats()["allocated_bytes.all.current"] >= x.nbytes

        with torch.backends.cudnn.flags(enabled=True, benchmark=True, benchmark_limit=3):
            assert torch.backends.cudnn.benchmark
        torch.cuda.tunable.enable()
        assert torch.cuda.tunable.is_enabled()
        torch.cuda.set_sync_debug_mode("warn")
        assert torch.cuda.get_sync_debug_mode() == 1
        with torch.cuda.nvtx.range("step"), torch.cuda.profiler.profile():
            assert x.sum().item() == 1000

        host, runtime = torch.ones(1000), torch.cuda.cudart()
        assert runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0) == 0
        assert host.is_pinned() and host[10:].is_pinned()
        assert runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0) != 0
        torch.cuda.check_error(runtime.cudaHostUnregister(host.data_ptr()))
        assert not host.is_pinned()

        assert torch.cuda.memory_allocated(torch.cuda.device(0)) >= x.nbytes
        assert len(torch.cuda.get_device_properties(0).uuid.bytes) == 16
        with pytest.raises(torch.cuda.CudaError, match="out of memory"):
            torch.cuda.check_error(2)
        with pytest.raises(RuntimeError, match="an output has shape"):
            torch.nn.parallel.comm.broadcast(x[:1], out=[x])
        with pytest.raises(RuntimeError, match="2 chunk sizes for 1 devices"):
            torch.nn.parallel.comm.scatter(x, [0], [400, 600])
        for refused in torch.cuda._compile_kernel, torch.cuda.MemPool, torch._C._nccl_reduce:
            with pytest.raises(remotedev.RemoteError, match="does not work on a remote GPU: it"):
                refused()
    """
    run_as_cuda(tmp_path, code.replace("sys.argv[1]", repr(str(tmp_path / "snapshot"))))


def test_streams_and_questions_in_compiled_code(tmp_path):
    code = """
        def overlapping(x):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                y = x.cos()
            y.record_stream(side)
            torch.cuda.current_stream().wait_stream(side)
            return y * 2

        def waiting(x):
            event, y = torch.cuda.Event(), x.cos()
            event.record()
            event.synchronize()
            return y * 2

        def asking(x):
            y = x.cos()
            torch.cuda.empty_cache()
            with torch.cuda.device(0):
                return y * (2 if torch.cuda.get_device_capability() >= (7, 0) else 0)

        for function in overlapping, waiting, asking:
            x = torch.ones(3, device="cuda", requires_grad=True)
            (y := torch.compile(function)(x)).sum().backward()
            torch.testing.assert_close([y, x.grad], [2 * x.cos(), -2 * x.sin()])
            torch.compiler.reset()
            torch.testing.assert_close(torch.compile(function, backend="aot_eager")(x.detach()), y)

        @torch.compile
        def aside(x):
            with torch.cuda.stream(side):
                y = x.cos()
            return y * y

        side, x.grad = torch.cuda.Stream(), None
        aside(x).sum().backward()
        torch.testing.assert_close(x.grad, -(2 * x).sin())
    """
    errors = run_as_cuda(tmp_path, code).stderr
    assert errors.count("Warning") == errors.count("runs op by op") > 0


def test_a_tensor_for_another_process_arrives_or_raises(tmp_path):
    code = """
        import multiprocessing, remotedev
        to_gpu = lambda batch: torch.stack(batch).cuda() * 2
        loader = torch.utils.data.DataLoader(torch.arange(4), 2, num_workers=1, collate_fn=to_gpu)
        assert [(x.is_cuda, x.tolist()) for x in loader] == [(True, [0, 2]), (True, [4, 6])]
        (queue := multiprocessing.Queue()).put([torch.ones(1).cuda()])
        with pytest.raises(remotedev.RemoteError, match="cannot be sent to another process"):
            queue.get(timeout=60)
    """
    run_as_cuda(tmp_path, code)
