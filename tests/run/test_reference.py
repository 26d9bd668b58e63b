"""The fingerprint of the model that a run started from."""

import torch

from tests.helpers import tiny_policy
from tests.pretend_gpu import A100, pretend_gpu
from trierl.run import reference


def test_a_gpu_takes_the_same_fingerprint_and_sends_no_weight_to_the_host(monkeypatch):
    policy, sent = tiny_policy(), []
    expected = torch.stack([x.detach().double().norm() for x in policy.model.parameters()])
    monkeypatch.setattr(reference, "NORM_ELEMENTS", 100)
    with pretend_gpu(A100), monkeypatch.context() as patch:
        policy.model.to("cuda")
        patch.setattr(torch.Tensor, "cpu", lambda x: sent.append(x.numel()) or x.to("cpu"))
        norms = reference._norms(policy)
    assert set(sent) == {1}
    torch.testing.assert_close(norms, expected, rtol=1e-12, atol=0)
