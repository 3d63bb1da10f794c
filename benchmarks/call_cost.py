"""The cost of calling a kernel on tiny tensors, checks and allocation included, as a multiple of torch.add's."""

import statistics
import timeit

import torch

import rlsched


def main() -> None:
    a, b = torch.randn(8, 8), torch.randn(8, 8)
    layer = torch.nn.Linear(8, 8).requires_grad_(False)
    calls = {
        "torch.add": torch.add,
        "add": rlsched.tune(torch.add, (a, b), trials=0),
        "matmul with a packed constant": rlsched.tune(lambda a, b: a @ b.T, (a, b), trials=0, constants=(1,)),
    }
    timers = [timeit.Timer("call(a, b)", globals={"call": call, "a": a, "b": b}) for call in calls.values()]
    calls["a Linear module"] = rlsched.tune(layer, (a,), trials=0)
    timers.append(timeit.Timer("call(a)", globals={"call": calls["a Linear module"], "a": a}))
    rounds = [[timer.timeit(2000) / 2000 for timer in timers] for _ in range(41)]
    for n, name in enumerate(calls):
        low, middle, high = statistics.quantiles(times[n] / times[0] for times in rounds)
        seconds = statistics.median(times[n] for times in rounds)
        print(f"{name}: {seconds * 1e6:.2f} us, {middle:.2f}x torch.add (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main()
