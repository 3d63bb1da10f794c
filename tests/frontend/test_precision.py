import torch

from rlsched.frontend.precision import full_precision


def test_tf32_is_off_inside_and_as_the_user_set_it_afterwards(request):
    def switches():
        return [torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision]

    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    with full_precision():
        assert switches() == ["ieee", "ieee"]
    assert switches() == ["tf32", "tf32"]
    assert torch.get_float32_matmul_precision() == "high"
