from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opforge import ops
from support import python


def test_several_threads_call_at_once(device):
    def work(seed):
        x = torch.randn(40 + seed, 2048, device=device)
        expected = torch.nn.functional.rms_norm(x, (2048,), x[0], 1e-6)
        for _ in range(20):
            torch.testing.assert_close(ops.rms_norm(x, x[0]), expected)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(12)))


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    program = """
        import os, signal, torch

        torch.set_num_threads(2)
        x = torch.randn(512, 512)
        expected = torch.nn.functional.rms_norm(x, (512,), x[0], 1e-6)[-1]  # Starts the pool.

        def agrees():
            from opforge import ops
            return torch.allclose(ops.rms_norm(x, x[0])[-1], expected, atol=1e-5)

        def in_child():
            if (child := os.fork()) == 0:
                signal.alarm(300)
                os._exit(0 if agrees() else 1)
            return os.waitpid(child, 0)[1] == 0

        print(in_child(), agrees(), in_child())  # Before the parent imports opforge, and after.
    """
    assert python(program).stdout == "True True True\n"


@pytest.mark.gpu
def test_a_kernel_runs_on_the_current_stream():
    x, weight = torch.zeros(64, 1024, device="cuda"), torch.ones(1024, device="cuda")
    ops.rms_norm(x, weight)
    torch.cuda.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(2.0)  # On any other stream, the kernel would run before this.
        torch.testing.assert_close(ops.rms_norm(x, weight), torch.ones_like(x))


@pytest.mark.gpu
def test_a_captured_graph_replays_on_new_values_and_a_new_matrix():
    x, table = torch.randn(2, 3, 5, 64, device="cuda"), torch.randn(5, 64, device="cuda")
    matrix = torch.eye(64, device="cuda").roll(32, 0)

    def program():
        normed = ops.rms_norm(x, table[0])
        turned = ops.rope_matrix(normed, matrix, table, table)
        return ops.rms_norm_backward(turned, x, table[0], 1e-6)

    program()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = program()
    x.normal_()
    matrix.normal_()
    graph.replay()

    torch.testing.assert_close(captured, program())
