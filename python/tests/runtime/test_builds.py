"""Builds of PyTorch differ in their private names. Each either works or is refused by name."""

WITHOUT = """
    import gc, sys, pytest, torch, tierstore

    for name in sys.argv[1:]:
        vars(torch._C).pop(name, None)
"""


def test_a_cpu_build_keeps_views_right(run_python):
    script = """
    plain = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(8))).requires_grad_(False)
    x, weight = torch.randn(2, 128), plain[1].weight.clone()
    want = plain(x)
    net = tierstore.attach(plain, device="cpu", ram=4 * weight.nbytes)

    def kept_by(keep):
        kept = []
        with net[1].register_forward_pre_hook(lambda module, _: kept.append(keep(module.weight))):
            assert torch.equal(net(x), want)
        assert torch.equal(net(x), want)
        return kept.pop()

    parameter = kept_by(lambda weight: weight)
    assert net.tierstore.stats()["ram_leased_bytes"] == 0
    with pytest.raises(RuntimeError, match="1.weight was kept"):
        parameter.sum()

    view = kept_by(lambda weight: weight.t())
    assert torch.equal(view, weight.t())
    with pytest.raises(RuntimeError):
        view.zero_()
    assert torch.equal(net(x), want)
    assert net.tierstore.stats()["ram_leased_bytes"] >= weight.nbytes
    del view
    gc.collect()  # the traceback has it too
    assert net.tierstore.stats()["ram_leased_bytes"] == 0
    """
    run_python(WITHOUT + script, "_storage_Use_Count", "_set_storage_data_ptr_access_error_msg")


def test_a_build_that_lacks_a_name_is_refused_at_first_use(run_python):
    script = """
    with pytest.raises(tierstore.UnsupportedError, match="lacks torch._C._disabled_torch_function_impl.*install"):
        tierstore.attach(torch.nn.Linear(2, 2), device="cpu")
    """
    run_python(WITHOUT + script, "_disabled_torch_function_impl")
