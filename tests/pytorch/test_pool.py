"""Our kernels on PyTorch's threads."""

from processes import run_python


def test_one_pool_of_pytorchs_size_and_forked_workers():
    run_python(
        """
        import os, torch, tvmops
        from torch.utils.data import DataLoader

        x, labels = torch.randn(301, 2003), torch.arange(301)
        loss = tvmops.softmax_with_cross_entropy

        def threads():
            return set(os.listdir("/proc/self/task"))

        torch.set_num_threads(1)
        expected, before = loss.value_and_grad(x, labels), threads()
        assert tvmops.get_num_threads() == 1
        tvmops.set_num_threads(4)
        loss.value_and_grad(x, labels)
        assert threads() <= before, "PyTorch's count is a limit for its tensors"

        torch.set_num_threads(4)
        x.exp()
        pool = threads()
        assert len(pool - before) >= 3
        for rows in 301, 17, 301:  # 17 rows are work for two threads.
            loss.value_and_grad(x[:rows], labels[:rows])
            x.exp()
            assert threads() == pool

        def work(_):
            _, from_numpy = loss.value_and_grad(x.numpy(), labels.numpy())
            return *loss.value_and_grad(x, labels), from_numpy

        loader = DataLoader(
            range(4), collate_fn=work, num_workers=2, multiprocessing_context="fork", timeout=120
        )
        for value, gradient, from_numpy in loader:
            assert value == expected[0] and gradient.equal(expected[1])
            assert (from_numpy == gradient.numpy()).all()
        """,
        TVMOPS_NUM_THREADS=None,
    )
